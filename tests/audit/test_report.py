import json
import re
import shutil

import pandas as pd
import pytest

from flwr_vfl import train
from flwr_vfl.audit.privacy.cases import job_case
from flwr_vfl.audit.privacy.replay import replay
from flwr_vfl.prediction.shapley import shapley_values
from tests.audit.pages import HOSTILE, Page, audit, files
from tests.federations import tables, write

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _short_attacks(monkeypatch):
    monkeypatch.setattr("flwr_vfl.attacks.adaptive._STEPS", 5)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, keys = tmp_path_factory.mktemp("audited"), tables(240, ("a", "R&D", "c"), classes=3)
    keys["labels"]["y"] = keys["labels"]["y"].map({0: HOSTILE, 1: "b", 2: "c"})
    train(**write(keys, folder), out=folder / "model", rounds=2, seed=0)
    return folder / "model"


def test_an_audit_attacks_as_every_party_changes_nothing_and_keeps_users_text_as_text(
    job, quick, capsys
):
    before = files(job)
    assert audit(job, "--only", "robustness") == 0
    assert set(files(job)) - set(before) == {job / "audit.json", job / "report.html"}
    assert before.items() <= files(job).items()

    found = json.loads((job / "audit.json").read_text())
    assert set(found["robustness"]["attacks"]) == {"a", "R&D", "c"}
    for attacks in found["robustness"]["attacks"].values():
        assert attacks["adaptive"]["undefended"]["accuracy"] < 0.05
        assert (
            attacks["swap x10"]["defended"]["accuracy"]
            > attacks["swap x10"]["undefended"]["accuracy"]
        )
    reported = json.loads((job / "metrics.json").read_text())["test"]["accuracy"]
    assert found["robustness"]["clean"]["defended"]["accuracy"] == reported
    assert len(found["backdoors"]["attacks"]) == 3
    shares = found["contributions"]
    total = sum(party["shapley"] for party in shares["parties"].values())
    assert total == pytest.approx(shares["together"] - shares["nobody"])

    page = Page(job / "report.html")
    assert HOSTILE in page.text
    assert "script" not in page.tags
    assert page.sources
    assert all(source.startswith("data:image/png") for source in page.sources)
    printed = capsys.readouterr().out
    assert printed.startswith(found["conclusion"][0])
    assert all(v["text"] in page.text and v["text"] in printed for v in found["verdicts"])


def test_only_files_whose_content_changed_since_the_training_are_named(tmp_path, quick, capsys):
    keys = tables(200)
    keys["labels"]["y"] = keys["parties"]["a"]["x0"]
    train(**write(keys, tmp_path), out=tmp_path / "job", defense="none", rounds=1, seed=0)
    for name in ("labels", "a"):
        pd.read_csv(file := tmp_path / f"{name}.csv")[:-1].to_csv(file, index=False)
    (tmp_path / "b.csv").write_bytes((tmp_path / "b.csv").read_bytes())
    (tmp_path / "c.csv").unlink()
    assert audit(tmp_path / "job", "--only", "robustness") == 0
    for text in (capsys.readouterr().out, Page(tmp_path / "job" / "report.html").text):
        assert re.findall(r"(\w+)\.csv changed after the training", text) == ["labels", "a"]


def test_a_regression_is_audited_from_the_servers_folder_alone(tmp_path, quick, monkeypatch):
    monkeypatch.setattr("flwr_vfl.audit.robustness._ATTACKED_ROWS", 15)
    keys = tables(200)
    keys["labels"]["y"] = keys["labels"]["y"] + 0.1 * keys["parties"]["a"]["x0"]
    metrics = train(**keys, out=tmp_path / "job", defense="none", rounds=3, seed=0)
    shutil.move(tmp_path / "job" / "server", tmp_path / "store")
    shutil.rmtree(tmp_path / "job")
    assert audit(tmp_path / "store") == 0
    found = json.loads((tmp_path / "store" / "audit.json").read_text())
    assert found["robustness"]["metric"] == "r2"
    assert found["robustness"]["clean"]["undefended"]["r2"] == metrics["test"]["r2"]
    sample = f"a random 15 of the {metrics['split']['test']} held-out rows"
    assert sample in Page(tmp_path / "store" / "report.html").text
    assert set(found["contributions"]["parties"]) == {"a", "b", "c"}
    advice = " ".join(verdict["text"] for verdict in found["verdicts"])
    assert "--defense rvfr" in advice
    assert "no attack on privacy was tried" in advice
    assert "'a' has had only noisy sums, in 1 training" in advice
    assert audit(tmp_path / "store", "--only", "privacy") == 0
    assert "noisy sums, ε = 3" in Page(tmp_path / "store" / "report.html").text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "does not exist"),
        (["parties"], "holds no trained model"),
        (["metrics.json"], "is a file"),
        ([".", "--model", "defualt"], "Did you mean 'default'?"),
        ([".", "--only", "privcy"], "Did you mean 'privacy'?"),
        (["parties/a", "--data", "a.csv", "--only", "robustness"], "Leave --model and --only out"),
        (["parties/a", "--data", "a.csv", "--group", "age"], "Leave --group out"),
        ([".", "--only", "privacy", "--group", "age"], "gives no scores by group"),
        ([".", "--group", "age"], "Add the column to the labels file"),
    ],
)
def test_a_mistake_gets_one_message(job, capsys, arguments, message):
    assert audit(job / arguments[0], *arguments[1:]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("players", [3, 12])
def test_shapley_values_share_a_joint_gain_and_give_nothing_to_a_bystander(players):
    def value(present):
        return 2.0 * (0 in present) + 1.0 * ({0, 1} <= present)

    assert shapley_values(value, players) == pytest.approx([2.5, 0.5] + [0] * (players - 2))


def test_a_model_without_held_out_rows_is_refused(tmp_path, quick, capsys):
    train(**tables(40), out=tmp_path, rounds=1, test_share=0, validation_share=0, defense="none")
    assert audit(tmp_path) == 2
    assert "larger test_share" in capsys.readouterr().err


def test_the_audits_copy_reads_numbers_and_dates_as_the_training_did(tmp_path, quick):
    keys = tables(120, ["a"])
    keys["parties"]["a"] = pd.DataFrame(
        {"id": keys["labels"]["id"], "income": [f"{48_001 + row % 50:,}" for row in range(120)]}
    )
    keys["labels"]["joined"] = [f"0{1 + row % 9}/0{1 + row % 7}/2024" for row in range(120)]
    out = tmp_path / "model"
    train(**write(keys, tmp_path), out=out, date_order="dmy", defense="none", rounds=1, seed=0)
    case = job_case(out, "cpu")
    assert set(replay(case.subjects, case.keys).captures) == {"a"}
    assert not (out / "job.json").stat().st_mode & 0o077
