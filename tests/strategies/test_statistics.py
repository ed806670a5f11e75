"""What ``metrics.json`` reports can be computed from the predictions alone."""

import numpy as np
import pytest
from sklearn import metrics as sk

from flwr_vfl import predict, train
from tests.federations import tables


def regression(truth, scored):
    told = scored["prediction"]
    return {
        "r2": sk.r2_score(truth, told),
        "rmse": sk.root_mean_squared_error(truth, told),
        "mae": sk.mean_absolute_error(truth, told),
        "bias": np.mean(told.to_numpy() - truth),
    }


def multiclass(truth, scored):
    told, sure = scored["prediction"].astype(int).to_numpy(), scored["probability"]
    gaps = (sure - (told == truth)).groupby(np.minimum(10 * sure, 9).astype(int)).sum()
    return {
        "accuracy": sk.accuracy_score(truth, told),
        "balanced_accuracy": sk.balanced_accuracy_score(truth, told),
        "macro_f1": sk.f1_score(truth, told, average="macro"),
        "ece": gaps.abs().sum() / len(truth),
    }


@pytest.mark.parametrize("recompute", [regression, multiclass])
def test_the_reported_statistics_are_those_of_the_predictions(tmp_path, quick, recompute):
    keys = tables(200, "a", classes=4)
    labels = keys["labels"]
    labels["part"] = np.repeat(["train", "validation", "test"], [100, 20, 80])
    if recompute is regression:
        labels["y"] = 500 + 40 * keys["parties"]["a"]["x0"]
    metrics = train(**keys, out=tmp_path, split_column="part", rounds=1, defense="none", seed=0)
    scored = predict(tmp_path, keys["parties"]).set_index("id").loc[labels["id"][120:]]
    expected = recompute(labels["y"][120:].to_numpy(), scored)
    assert {name: metrics["test"][name] for name in expected} == pytest.approx(expected, abs=1e-3)
