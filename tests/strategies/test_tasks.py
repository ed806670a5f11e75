import numpy as np
import pandas as pd
import pytest

from flwr_vfl import predict, train
from tests.federations import tables


def fit_and_predict(keys, out, **settings):
    metrics = train(**keys | settings, out=out, seed=0, rounds=3)
    return metrics, predict(out, keys["parties"], rows=keys["labels"])


@pytest.mark.slow
def test_binary_with_a_chosen_positive_class_and_threshold(tmp_path):
    keys = tables(parties="a")
    words = keys["labels"]["y"] = keys["labels"]["y"].map({0: "fraud", 1: "ok"})
    settings = {"positive": "fraud", "threshold": 0.2, "defense": "none"}
    metrics, scored = fit_and_predict(keys, tmp_path, **settings)
    assert metrics["task"] == "binary"
    assert set(metrics["test"]) == {"accuracy", "auc", "pr_auc", "ks", "brier", "ece", "log_loss"}
    chance = scored["probability"]
    assert chance[words == "fraud"].mean() > chance[words == "ok"].mean() + 0.2
    assert chance.between(0.2, 0.8).any()
    assert scored["prediction"].eq("fraud").equals(chance > 0.2)
    strict = predict(tmp_path, keys["parties"], threshold=0.8)
    assert strict["prediction"].eq("fraud").equals(chance > 0.8)


@pytest.mark.slow
def test_many_classes_in_the_users_own_words(tmp_path, quick):
    keys = tables(classes=3)
    words = keys["labels"]["y"] = keys["labels"]["y"].map(dict(enumerate(["ná", "007", "a, b"])))
    metrics, scored = fit_and_predict(keys, tmp_path)
    assert metrics["task"] == "multiclass"
    assert {"accuracy", "balanced_accuracy", "macro_f1", "ece"} <= set(metrics["test"])
    assert (scored["prediction"] == words).mean() > 0.9
    assert scored["probability"].between(1 / 3, 1).all()


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.slow
def test_regression_answers_in_each_targets_own_units(tmp_path, count):
    keys, names = tables(), [f"y{number}" for number in range(count)]
    for number, name in enumerate(names):
        column = keys["parties"]["abc"[number % 3]][f"x{number % 4}"]
        keys["labels"][name] = 10**number * (column + 100)
    del keys["labels"]["y"]
    metrics, scored = fit_and_predict(keys, tmp_path, target=names, gradient_epsilon="off")
    assert (metrics["task"], next(iter(metrics["test"]))) == ("regression", "r2")
    assert metrics["test"]["r2"] > 0.8
    assert scored["probability"].isna().all()
    columns = {"prediction": "y0"} | {f"prediction_{name}": name for name in names if count > 1}
    for column, name in columns.items():
        assert (scored[column] - keys["labels"][name]).abs().mean() < keys["labels"][name].std() / 2


@pytest.mark.slow
def test_the_inferred_task_can_be_overridden(tmp_path, quick):
    metrics, scored = fit_and_predict(tables(classes=4), tmp_path, task="regression")
    assert metrics["task"] == "regression"
    assert scored["prediction"].nunique() > 4


@pytest.mark.parametrize("defense", ["rvfr", "none"])
@pytest.mark.slow
def test_the_label_holders_own_features_count(tmp_path, defense, caplog):
    keys = tables(parties="a")
    keys["labels"] = keys["labels"].merge(keys["parties"]["a"])
    keys["parties"]["a"] = keys["parties"]["a"].assign(id=keys["labels"]["id"][::-1].to_numpy())
    metrics, scored = fit_and_predict(keys, tmp_path, defense=defense)
    alone = {name: party["alone"]["auc"] for name, party in metrics["parties"].items()}
    assert min(metrics["test"]["auc"], alone["label-holder"]) > 0.85 > 0.7 > alone["a"]
    assert scored["missing"].eq("").all()
    assert predict(tmp_path, keys["parties"])["missing"].eq("label-holder").all()
    assert "own features are missing" in caplog.text


@pytest.mark.slow
def test_a_rare_class_in_a_sorted_file_is_found_by_the_default_training(tmp_path):
    generator, rare = np.random.default_rng(0), np.arange(1500) >= 1470
    ids = [f"{row:04d}" for row in range(1500)]
    parties = {name: (ids, generator.normal(size=(1500, 4)) + 2 * rare[:, None]) for name in "abc"}
    keys = {"labels": pd.DataFrame({"id": ids, "y": rare}), "target": "y", "parties": parties}
    metrics = train(**keys, out=tmp_path, seed=0)
    assert metrics["test"]["auc"] > 0.9
    assert any("imbalanced: 98.0%" in note for note in metrics["notes"])
    truth = np.arange(400) >= 200
    fresh = {name: generator.normal(size=(400, 4)) + 2 * truth[:, None] for name in "abc"}
    found = predict(tmp_path, fresh)["prediction"].eq("True")
    assert found[truth].mean() > 0.7
    assert found[~truth].mean() < 0.02


@pytest.mark.slow
def test_classes_of_one_and_two_rows_do_not_stop_the_default_training(tmp_path, quick):
    keys = tables(classes=3)
    keys["labels"].loc[:2, "y"] = [7, 8, 8]
    metrics, scored = fit_and_predict(keys, tmp_path)
    assert metrics["test"]["accuracy"] > 0.9
    assert any("Rare classes" in note and "'7', '8'" in note for note in metrics["notes"])
    assert scored["probability"].notna().all()


@pytest.mark.parametrize(
    ("rows", "settings"), [(4, {}), (40, {"test_share": 0, "validation_share": 0})]
)
@pytest.mark.slow
def test_very_few_rows_or_none_held_out(tmp_path, rows, settings, quick):
    metrics, scored = fit_and_predict(tables(rows), tmp_path, **settings)
    assert sum(metrics["split"].values()) == rows
    assert bool(metrics["test"]) == (not settings)
    assert scored["probability"].between(0, 1).all()
