import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk

from flwr_vfl import predict, train
from flwr_vfl.audit.performance import tables as performance_tables
from flwr_vfl.cli import main
from flwr_vfl.data.labels.groups import Groups
from flwr_vfl.evaluation.statistics import Scored
from flwr_vfl.models.task import Task
from tests.audit.pages import HOSTILE, Page, audit
from tests.federations import tables

ROWS = 1500


def performance(folder, *more):
    assert audit(folder, "--only", "performance", *more) == 0
    return json.loads((folder / "audit.json").read_text())


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A weighted scorecard whose partner knows nothing of one region, and its test predictions."""
    folder, rng = tmp_path_factory.mktemp("performance"), np.random.default_rng(0)
    ids, (own, good, noise) = [f"p{row}" for row in range(ROWS)], rng.normal(size=(3, ROWS))
    region = rng.choice(["north", HOSTILE], ROWS, p=[0.7, 0.3])
    odds = own + 4 * good * (region == "north") + rng.logistic(size=ROWS)
    labels = pd.DataFrame({"id": ids, "y": (odds > 1).astype(int), "own": own, "Region": region})
    labels["w"] = rng.integers(1, 3, ROWS)
    labels["part"] = np.repeat(["train", "validation", "test"], [800, 100, 600])
    columns = {"good": good, "noise": noise, "reseller": own}
    parties = {name: pd.DataFrame({"id": ids, "x": x}) for name, x in columns.items()}
    settings = {"weight": "w", "split_column": "part", "columns": {"region": "ignore"}}
    settings |= {"gradient_epsilon": "off"}
    train(
        labels=labels, target="y", parties=parties, out=folder, scorecard=True, seed=0, **settings
    )
    test = labels[labels["part"] == "test"]
    return folder, test.merge(predict(folder, parties, rows=test), on="id")


@pytest.fixture(scope="module")
def report(job, tmp_path_factory):
    store = shutil.copytree(job[0] / "server", tmp_path_factory.mktemp("alone") / "store")
    return performance(store, "--group", "region"), Page(store / "report.html")


@pytest.mark.slow
def test_the_label_holders_store_gives_the_trainings_own_figures(job, report):
    (found, page), reported = report, json.loads((job[0] / "metrics.json").read_text())
    assert found["performance"]["statistics"] == reported["test"]
    assert found["performance"]["intervals"] == reported["test_intervals"]
    assert f"AUC is {reported['test']['auc']:.3f}" in found["conclusion"][0]
    assert page.text.index(found["conclusion"][0]) < page.text.index(found["verdicts"][0]["text"])
    assert HOSTILE in page.text
    assert "script" not in page.tags


def test_the_tables_agree_with_the_predictions(job, report):
    rows, found = job[1], report[0]["performance"]
    for line in found["groups"]["Region"]:
        own = rows[rows["Region"] == line["group"]]
        auc = sk.roc_auc_score(own["y"], own["probability"], sample_weight=own["w"])
        assert (line["rows"], line["score"]) == (len(own), pytest.approx(auc, abs=1e-4))
        assert line["observed"] == pytest.approx(np.average(own["y"], weights=own["w"]))
    assert sum(line["is_current"] for line in found["thresholds"]) == 1
    for line in found["thresholds"]:
        decisions = rows["y"], rows["probability"] > line["threshold"]
        assert line["recall"] == pytest.approx(sk.recall_score(*decisions, sample_weight=rows["w"]))
    top = rows.nlargest(found["deciles"][0]["rows"], "probability")
    captured = (top["y"] @ top["w"]) / (rows["y"] @ rows["w"])
    assert found["deciles"][0]["captured"] == pytest.approx(captured)
    assert found["deciles"][0]["covered"] == pytest.approx(0.1, abs=0.02)
    assert f"weaker where Region is “{HOSTILE}”" in report[0]["conclusion"][1]


def test_only_a_partner_with_news_has_an_interval_above_zero(report):
    parties = report[0]["contributions"]["parties"]
    for figure in ("gain", "lost_without"):
        assert parties["good"]["intervals"][figure][0] > 0.05
        for name in ("noise", "reseller"):
            low, high = parties[name]["intervals"][figure]
            assert low <= 0 <= high
    assert "most valuable partner is 'good'" in report[0]["conclusion"][0]


def test_a_misspelt_group_is_refused_with_the_nearest_column(job, capsys):
    assert audit(job[0], "--only", "performance", "--group", "regon") == 2
    assert "Did you mean 'Region'?" in capsys.readouterr().err


def test_rows_with_equal_scores_share_a_decile():
    scores = torch.tensor([[0.0, 1.0]] * 30 + [[0.0, -1.0]] * 70)
    lines = performance_tables.deciles(Scored(Task("binary", 2), scores, torch.arange(100) % 2))
    assert [(line["rows"], line["lift"]) for line in lines] == [(30, 1), (70, 1)]


def test_a_group_with_one_positive_gets_no_auc():
    scores, targets = torch.linspace(0, 1, 200).view(100, 2), torch.zeros(100).long()
    targets[49:75] = 1
    halves = Groups(["one", "half"], np.arange(100) // 50)
    lines = performance_tables.groups(Scored(Task("binary", 2), scores, targets), halves, "auc")
    assert ["score" in line for line in lines] == [False, True]


@pytest.mark.slow
def test_forgotten_rows_leave_the_tables_and_the_report_says_so(job, tmp_path, quick):
    store = shutil.copytree(job[0] / "server", tmp_path / "store")
    job[1]["id"][:100].to_csv(tmp_path / "ids.csv", index=False)
    with pytest.raises(SystemExit, match="0"):
        main(["forget", str(store), "--ids", str(tmp_path / "ids.csv")])
    lines = performance(store, "--group", "Region")["performance"]["groups"]["Region"]
    left = job[1]["Region"][100:].value_counts().to_dict()
    assert {line["group"]: line["rows"] for line in lines} == left
    assert "The store keeps 500 of these rows" in Page(store / "report.html").text


@pytest.mark.slow
@pytest.mark.parametrize("case", ["binary-own-features", "multiclass", "regression"])
def test_a_store_of_the_first_release_is_reported_on(case, tmp_path, quick, capsys):
    shutil.unpack_archive(Path(__file__).parents[1] / "compatibility/format-1.zip", tmp_path)
    store = tmp_path / case / "server"
    found = performance(store)["performance"]
    reported = json.loads((tmp_path / case / "metrics.json").read_text())["test"]
    assert reported.items() < found["statistics"].items()
    assert found["metric"] in found["intervals"]
    assert audit(store, "--group", "age") == 2
    assert "train it again" in capsys.readouterr().err
    (store / "models/default/embeddings.safetensors").unlink()
    assert audit(store) == 2
    assert "If forget deleted it" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("parts", [("validation", 20), ("test", 6)])
def test_held_out_rows_of_one_class_or_without_test_rows_are_reported_on(tmp_path, quick, parts):
    keys, (part, count) = tables(80, "a"), parts
    labels = keys["labels"].assign(part="train")
    labels.loc[labels.index[(labels["y"] == 0) | (part == "validation")][:count], "part"] = part
    train(**keys | {"labels": labels}, out=tmp_path, split_column="part", rounds=1, seed=0)
    assert performance(tmp_path)["conclusion"][0].startswith(f"On {count} {part} rows")
