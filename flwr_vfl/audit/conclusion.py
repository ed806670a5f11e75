"""The few sentences that open an audit: how good the model is, and its largest risk."""

from collections.abc import Sequence
from typing import Any

from flwr_vfl.audit.results import scored_part
from flwr_vfl.audit.section import Section
from flwr_vfl.models.task import HEADLINES, METRIC_NAMES

# Of two findings of one level, the larger risk is the one that takes less to happen. A weak model
# takes nothing, and most leaks need no cheating. A lie takes less than a backdoor.
_BY_EFFORT = ("performance", "privacy", "robustness", "scorecard", "backdoors")
_MEANINGS = {
    "auc": "It ranks a positive row above a negative one {:.0%} of the time, and guessing 50%.",
    "accuracy": "It names the right class for {:.0%} of rows.",
    "r2": "It explains {:.0%} of the target's variance.",
}


def describe_quality(metrics: dict[str, Any], intervals: dict[str, list[float]]) -> str:
    """Return the training's headline figure, and what it means."""
    part = scored_part(metrics)
    metric = next((m for m in (HEADLINES[metrics["task"]], "accuracy") if m in metrics[part]), None)
    if metric is None:
        return "The model has too few held-out rows to tell how good it is."
    score = metrics[part][metric]
    ends = intervals.get(metric)
    spread = f" (95% interval {ends[0]:.3f} to {ends[1]:.3f})" if ends else ""
    return (
        f"On {metrics['split'][part]:,} {part} rows, the model's {METRIC_NAMES[metric]} is "
        f"{score:.3f}{spread}. {_MEANINGS[metric].format(max(0, score))}"
    )


def conclude(quality: str | None, sections: Sequence[Section]) -> list[str]:
    """Return the conclusion's paragraphs. `quality` is None in a party's own audit."""
    opening = " ".join(filter(None, [quality, *(section.summary for section in sections)]))
    by_name = {section.name: section for section in sections}
    found = [v for name in _BY_EFFORT if name in by_name for v in by_name[name].verdicts]
    gaps = [gap for section in sections for gap in section.findings.get("skipped", ())]
    found = [verdict for verdict in found if not any(gap in verdict.text for gap in gaps)]
    risks = [v for level in ("bad", "caution") for v in found if v.level == level and v.is_risk]
    if risks:
        closing = f"The largest risk found: {risks[0].text}"
    else:
        closing = "What was tested shows no risk that calls for another setting."
    tested = {name for name, section in by_name.items() if not section.findings.get("skipped")}
    untested = [
        words
        for name, words in (("robustness", "lying parties"), ("privacy", "privacy"))
        if name not in tested
    ]
    if quality and untested:
        closing += f" This report does not fully cover {' or '.join(untested)}."
    return [paragraph for paragraph in (opening, closing) if paragraph]
