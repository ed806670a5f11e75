import json
import shutil

import numpy as np
import pytest
from torch import nn

from flwr_vfl import train
from flwr_vfl.audit.privacy import audit_party, audit_party_store, audit_privacy
from flwr_vfl.audit.privacy.cases import job_case
from flwr_vfl.audit.privacy.examination import ATTACKS
from flwr_vfl.audit.privacy.replay import replay
from flwr_vfl.errors import InputError
from tests.federations import tables, write

pytestmark = pytest.mark.slow

HOSTILE = "<b>$x^$"
FALSE_CODES = ["false-sums", "false-gradient", "many-scores", "retraining"]
WITHOUT_LEVELS = [attack for attack in ATTACKS if attack not in FALSE_CODES]


@pytest.fixture(autouse=True)
def _short_attacks(quick, monkeypatch):
    steps = {"fsha": (4, 2), "unsplit": (6, 3), "steering": (2, 1)}
    monkeypatch.setattr("flwr_vfl.audit.privacy.examination._STEPS", steps)
    monkeypatch.setattr("flwr_vfl.audit.privacy.cases.SAMPLE_ROWS", 300)
    monkeypatch.setattr("flwr_vfl.audit.privacy.cases.DEFAULT_ROUNDS", 2)


@pytest.fixture
def _no_other_presets(monkeypatch):
    monkeypatch.setattr("flwr_vfl.audit.privacy.examination.PRESETS", {"off": {}})


def job(folder, keys, **settings):
    train(**write(keys, folder), out=folder / "job", rounds=2, seed=0, **settings)
    return folder / "job"


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def texts(section, level):
    return " ".join(verdict.text for verdict in section.verdicts if verdict.level == level)


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_a_default_job_shows_what_each_budget_costs_and_hides(tmp_path, monkeypatch, task):
    monkeypatch.setattr("flwr_vfl.audit.privacy.budgets.EPSILONS", [1] * (task == "binary"))
    monkeypatch.setattr("flwr_vfl.audit.privacy.false_codes._MOST_TRAININGS", 2)
    if task != "binary":
        monkeypatch.setattr("flwr_vfl.audit.privacy.examination.code_attacks", lambda *_: {})
    keys = tables(parties="a", classes=3 if task == "multiclass" else 2)
    keys["parties"]["a"] = keys["parties"]["a"][["id", "x0", "x1"]]
    if task == "regression":
        keys["labels"]["y"] = keys["parties"]["a"]["x0"] + np.random.default_rng(1).normal(size=300)
    out = job(tmp_path, keys)
    before = files(tmp_path)
    section = audit_privacy(out, "cpu")
    assert files(tmp_path) == before
    findings = json.loads(json.dumps(section.findings, allow_nan=False))
    assert (findings["skipped"], findings["presets"]) == ([], {})
    lines = {line["epsilon"]: line for line in findings["budgets"]["lines"]}
    now = lines[3]["parties"]["a"]
    assert [epsilon for epsilon, line in lines.items() if line["is_current"]] == [3]
    assert lines[None]["parties"]["a"]["attack"] == 1
    assert findings["budgets"]["packed"]["attack"] > 0.99
    assert 0.5 < now["model"] < 1
    assert now["attack"] < min(now["model"] + 0.15, 0.999)
    assert "changes its code can read" in texts(section, "caution")
    assert f"{lines[None]['score']:.3f}" in section.html
    if task == "binary":
        party = findings["parties"]["a"]
        assert list(lines) == [1, 3, None]
        assert list(party["attacks"]) == ["known-pairs", "stored-model", *FALSE_CODES]
        assert (party["rotation"], party["limits"]["levels"]) == (None, 24)
        assert "trains again and again" in texts(section, "bad")
        assert party["attacks"]["false-gradient"]["identified"] <= 0.24


@pytest.mark.parametrize("levels", [None, 8])
def test_an_older_job_is_copied_with_a_clear_gradient_and_the_levels_that_it_had(tmp_path, levels):
    out = job(tmp_path, tables(100, parties="a"), schedule="epoch", defense="none")
    stored = json.loads((out / "job.json").read_text())
    del stored["gradient_epsilon"], stored["parties"]["a"]["levels"]
    stored["parties"]["a"] |= {"learner": "bottom"} | ({"levels": levels} if levels else {})
    (out / "job.json").write_text(json.dumps(stored))
    case = job_case(out, "cpu")
    capture = replay(case.subjects, case.keys).captures["a"]
    assert capture.subject.limits["levels"] == levels
    assert capture.sums is None
    assert len(capture.transcript.received) == (1 if levels else 2)


def test_an_epoch_job_is_attacked_both_ways_and_left_as_it_was(tmp_path):
    keys = tables(parties="a")
    keys["parties"]["a"] = keys["parties"]["a"].rename(columns={"x0": HOSTILE})
    keys["labels"]["y"] = np.random.default_rng(1).choice(["no", "yes"], 300)
    keys["labels"]["own"] = np.linspace(0, 1, 300)
    out = job(tmp_path, keys, schedule="epoch")
    before = files(tmp_path)
    section = audit_privacy(out, "cpu")
    assert files(tmp_path) == before
    findings = json.loads(json.dumps(section.findings, allow_nan=False))
    party, presets = findings["parties"]["a"], findings["presets"]
    assert (list(party["attacks"]), findings["skipped"]) == (WITHOUT_LEVELS, [])
    assert party["attacks"]["stored-model"]["columns"][HOSTILE] > 0.9
    assert party["baselines"]["class-mean"]["columns"][HOSTILE] < 0.1
    assert [name for name, row in presets.items() if row["is_current"]] == ["off"]
    off, strict = (presets[p]["parties"]["a"]["known-pairs"] for p in ("off", "strict"))
    assert strict["identified"] < off["identified"] / 2
    assert "knows a few hundred of the rows can rebuild much" in texts(section, "bad")
    assert "gradient_epsilon = 3, hides them" in texts(section, "bad")
    assert "<b>" not in section.html
    assert "&lt;b&gt;" in section.html
    assert not section.shows_private_rows


def test_a_party_at_its_cap_is_audited_without_spending_a_version(tmp_path):
    limits = {"clip": 1.0, "noise": 0.3, "max_versions": 3}
    out = job(tmp_path, tables(parties="a"), schedule="epoch", party=limits, label_epsilon=1.0)
    before = files(tmp_path)
    findings = audit_privacy(out, "cpu").findings
    assert files(tmp_path) == before
    assert findings["skipped"] == []
    assert list(findings["presets"]) == ["current", "off", "moderate", "strict"]
    assert findings["parties"]["a"]["epsilon"] > 10
    assert "allowed" in findings["labels"]["parties"]["a"]


@pytest.mark.usefixtures("_no_other_presets")
def test_what_cannot_be_audited_is_named_and_the_rest_goes_on(tmp_path):
    keys = tables(parties="abc")
    keys["labels"]["y"] = keys["parties"]["a"]["x0"]
    keys = write(keys, tmp_path)
    keys["parties"]["c"] = {"data": keys["parties"]["c"], "bottom": nn.Linear(4, 3)}
    train(**keys, out=tmp_path / "job", schedule="epoch", rounds=1, defense="none")
    (tmp_path / "b.csv").unlink()
    section = audit_privacy(tmp_path / "job", "cpu")
    assert (list(section.findings["parties"]), section.findings["metric"]) == (["a"], "r2")
    gone, lost = section.findings["skipped"]
    assert "no such file" in gone
    assert "passed from Python" in lost
    assert "not fully measured" in texts(section, "caution")


def test_data_from_memory_gives_a_section_that_claims_nothing(tmp_path):
    train(**tables(parties="a"), out=tmp_path, rounds=1, defense="none")
    section = audit_privacy(tmp_path, "cpu")
    assert "passed in memory" in section.html
    assert [verdict.level for verdict in section.verdicts] == ["caution"]


@pytest.mark.usefixtures("_no_other_presets")
def test_a_party_audits_its_images_with_nothing_but_its_file_and_store(digits, tmp_path):
    ids, images = digits["parties"]["nw"]
    np.savez(file := tmp_path / "nw.npz", id=ids, x=images)
    train(
        **digits | {"parties": {"nw": file}},
        out=tmp_path / "job",
        schedule="epoch",
        rounds=1,
        defense="none",
    )
    shutil.rmtree(tmp_path / "job/server")
    section = audit_party_store(tmp_path / "job/parties/nw", file, "cpu")
    party = section.findings["parties"]["nw"]
    assert section.shows_private_rows
    assert section.html.count("<img") == 1
    assert party["attacks"]["stored-model"]["ssim"] > party["baselines"]["mean"]["ssim"]
    assert set(WITHOUT_LEVELS) - set(party["attacks"]) == {"fsha-labels"}
    assert section.findings["labels"] is section.findings["metric"] is None


def test_a_party_can_audit_before_it_has_joined_a_training(tmp_path):
    write(tables(parties="a"), tmp_path)
    (config := tmp_path / "party.toml").write_text(
        'name = "a"\nstore = "store"\ndata = "a.csv"\nprivacy = "strict"\nlevels = "off"\n'
    )
    findings = audit_party(config, "cpu").findings
    assert findings["presets"]["strict"]["is_current"]
    assert "stored-model" not in findings["parties"]["a"]["attacks"]
    assert not (tmp_path / "store").exists()
    with pytest.raises(InputError, match="holds no finished model"):
        audit_party_store(tmp_path / "store", tmp_path / "a.csv", "cpu")


def test_too_few_rows_are_refused_rather_than_called_safe(tmp_path):
    write(tables(rows=30, parties="a"), tmp_path)
    (config := tmp_path / "party.toml").write_text('name = "a"\nstore = "s"\ndata = "a.csv"\n')
    with pytest.raises(InputError, match="needs 60"):
        audit_party(config, "cpu")
