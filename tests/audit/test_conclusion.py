import pytest

from flwr_vfl.audit.backdoors import _verdicts
from flwr_vfl.audit.conclusion import conclude
from flwr_vfl.audit.section import Section, Verdict


def backdoor(untriggered, triggered):
    result = {"untriggered": untriggered, "parties": {"a": triggered}}
    sides = {"undefended": {"untriggered": 0.1, "parties": {"a": 1.0}}, "defended": result}
    findings = {"skipped": [], "model_is": "defended", "target": "0", "attacks": {"any": sides}}
    return _verdicts(findings, ())[0]


@pytest.mark.parametrize(
    ("untriggered", "triggered", "level"),
    [(0.86, 0.86, "good"), (0.86, 0.885, "good"), (1, 1, "good"), (0, 0.2, "caution")],
)
def test_a_backdoor_counts_only_above_the_rate_without_a_trigger(untriggered, triggered, level):
    assert backdoor(untriggered, triggered).level == level


def test_a_backdoor_is_quoted_as_a_rise():
    assert "by 14 points, from 86% with no trigger to 100%" in backdoor(0.86, 1.0).text


def test_the_largest_risk_is_the_gravest_finding_and_never_a_gap():
    gap = Section("privacy", {"skipped": ["No file."]}, "", [Verdict("caution", "Oh. No file.")])
    lies = Section("robustness", {}, "", [Verdict("good", "Fine."), Verdict("caution", "Lies.")])
    planted = Section("backdoors", {}, "", [Verdict("bad", "Planted.")])
    assert conclude("Good.", [gap, lies]) == [
        "Good.",
        "The largest risk found: Lies. This report does not fully cover privacy.",
    ]
    assert conclude(None, [gap, lies, planted]) == ["The largest risk found: Planted."]
