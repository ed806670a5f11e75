"""``evaluate`` against scikit-learn on what ``predict`` gives."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from flwr_vfl import VflError, evaluate, predict, train
from flwr_vfl.cli import main
from tests.federations import tables, write

PARTS = np.array(["train", "train", "validation", "test"])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The model "old" knows the first 200 rows and the weak party, and "new" 280 and both."""
    folder, keys = tmp_path_factory.mktemp("compared"), tables(400, "ab")
    keys["parties"]["a"].iloc[:, 1:] += np.random.default_rng(0).normal(0, 5, (400, 4))
    labels = keys["labels"].assign(y=lambda frame: frame["y"].map({0: "good", 1: "bad"}))
    files = write(keys | {"labels": labels}, folder)["parties"]
    for name, count, parties in (("old", 200, "a"), ("new", 280, "ab")):
        parts = PARTS[np.arange(count) % 4]
        train(
            labels=labels[:count].assign(part=parts),
            parties={party: files[party] for party in parties},
            out=folder / name,
            **{"target": "y", "split_column": "part", "positive": "bad", "rounds": 2, "seed": 0},
        )
    return folder, labels, files


def unseen(labels, count):
    at = np.arange(len(labels))
    return labels[(at >= count) | (at % 4 == 3)]


def independently(folder, files, labels):
    frame = predict(folder, files, rows=labels[["id"]])
    truth, chance = (labels["y"] == "bad").to_numpy(), frame["probability"].to_numpy()
    scores = {
        "auc": metrics.roc_auc_score(truth, chance),
        "accuracy": np.mean(frame["prediction"].to_numpy() == labels["y"].to_numpy()),
        "brier": metrics.brier_score_loss(truth, chance),
    }
    return scores, (chance - truth) ** 2


def test_a_model_is_scored_on_its_test_rows_and_on_new_ones(data):
    folder, labels, files = data
    # As next month's export might be: in another order and spelling, and not all labelled yet.
    given = labels.assign(y=labels["y"].str.upper().where(labels.index < 390)).sample(
        frac=1, random_state=0
    )
    result = evaluate(folder / "old", {"a": files["a"]}, labels=given)
    assert result["rows"] == 240
    assert result["left_out"] == {"learnt": 150, "unanswered": 0, "unlabelled": 10}
    expected, _ = independently(folder / "old", {"a": files["a"]}, unseen(labels[:390], 200))
    assert {name: result["scores"][name] for name in expected} == pytest.approx(expected)
    assert result["intervals"]["auc"][0] < expected["auc"] < result["intervals"]["auc"][1]


def test_two_models_are_compared_in_pairs_on_rows_that_neither_learnt_from(data, capsys):
    folder, labels, files = data
    parties = [word for file in files.values() for word in ("--party", file)]
    flags = ["--labels", folder / "labels.csv", "--against", folder / "new", *parties]
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, ["evaluate", folder / "old", *flags, "--out", folder / "result.json"])])
    result, rows = json.loads((folder / "result.json").read_text()), unseen(labels, 280)
    assert result["rows"] == len(rows) == 190
    old, old_errors = independently(folder / "old", {"a": files["a"]}, rows)
    new, new_errors = independently(folder / "new", files, rows)
    for key, expected in (("scores", old), ("against", new)):
        assert {name: result[key][name] for name in expected} == pytest.approx(expected)
    gaps = old_errors - new_errors
    reach = 1.96 * gaps.std() / np.sqrt(len(gaps))
    normal = [gaps.mean() - reach, gaps.mean() + reach]
    assert result["difference_intervals"]["brier"] == pytest.approx(normal, abs=reach / 4)
    assert f"{folder / 'new'} is shown to be better" in capsys.readouterr().out


def test_a_row_that_nobody_holds_is_counted_and_not_scored(data):
    folder, labels, files = data
    result = evaluate(folder / "new", files, labels=labels.replace({"id": {"00399": "stranger"}}))
    assert (result["rows"], result["left_out"]["unanswered"]) == (189, 1)


def test_a_model_does_not_differ_from_itself(data):
    folder, labels, files = data
    result = evaluate(folder / "new", files, labels=labels, against=folder / "new")
    assert set(map(tuple, result["difference_intervals"].values())) == {(0, 0)}


def test_what_cannot_be_scored_is_refused(data, tmp_path):
    folder, labels, files = data
    with pytest.raises(VflError, match="every row trained or tuned a model"):
        evaluate(folder / "new", files, labels=labels[:280].drop(unseen(labels[:280], 280).index))
    with pytest.raises(VflError, match="knows no class 'unsure'"):
        evaluate(folder / "new", files, labels=labels.replace({"y": {"good": "unsure"}}))
    with pytest.raises(VflError, match="No model to evaluate has a party 'b'"):
        evaluate(folder / "old", files, labels=labels)
    untagged = shutil.copytree(folder / "new", tmp_path / "new")
    next(untagged.glob("server/models/*/tags.safetensors")).unlink()
    with pytest.raises(VflError, match="has no row tags"):
        evaluate(untagged, files, labels=labels)


@pytest.mark.parametrize("task", ["multiclass", "regression"])
def test_the_training_labels_give_the_test_scores_of_the_training(tmp_path, task):
    keys = tables(240, "a", classes=3)
    keys["labels"] = keys["labels"].assign(own=np.arange(240) % 7, w=1 + np.arange(240) % 3)
    trained = train(**keys, out=tmp_path, task=task, weight="w", rounds=1, seed=0, defense="none")
    result = evaluate(tmp_path, keys["parties"], labels=keys["labels"])
    assert result["rows"] == trained["split"]["test"]
    assert result["scores"] == pytest.approx(trained["test"], abs=1e-4)
    with pytest.raises(VflError, match="'own'"):
        evaluate(tmp_path, keys["parties"], labels=keys["labels"].drop(columns="own"))


def test_a_new_row_of_a_group_that_trained_is_left_out(tmp_path):
    keys = tables(240, "a")
    labels = keys["labels"].assign(person=pd.Series(np.arange(240) % 120).map("p{}".format))
    early = keys | {"labels": labels[:120]}
    trained = train(**early, out=tmp_path, group="person", rounds=1, seed=0, defense="none")
    result = evaluate(tmp_path, keys["parties"], labels=labels)
    assert result["rows"] == 2 * trained["split"]["test"]
