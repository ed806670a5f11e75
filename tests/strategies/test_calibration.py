import numpy as np
import pytest

from flwr_vfl import predict, train
from tests.federations import tables


@pytest.mark.parametrize("scorecard", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_rate_that_rose_after_the_training_rows_is_calibrated_for(tmp_path, quick, scorecard):
    keys, rng = tables(3000), np.random.default_rng(1)
    labels = keys["labels"]
    for frame in keys["parties"].values():
        frame.iloc[:, 1:] += 8 * rng.normal(size=(len(frame), 4))
    labels["part"] = np.repeat(["train", "validation", "test"], [1800, 600, 600])
    keys["labels"] = labels[(labels["part"] != "train") | (labels["y"] == 0) | (labels.index < 500)]
    settings = {"scorecard": True, "max_influence": 0.3} if scorecard else {"rounds": 2}
    metrics = train(**keys, out=tmp_path, split_column="part", seed=0, **settings)
    assert metrics["findings"]["calibration"]["shift"] > 0

    scored = predict(tmp_path, keys["parties"], explain=True, certify=scorecard)
    scored = scored.set_index("id").loc[labels["id"][2400:]]
    chances, truth = scored["probability"].to_numpy(), labels["y"][2400:].to_numpy()
    assert chances.mean() == pytest.approx(truth.mean(), abs=0.06)
    assert np.square(chances - truth).mean() == pytest.approx(metrics["test"]["brier"], abs=1e-4)
    points = scored.filter(like="points_")
    assert np.allclose(points.sum(axis=1), np.log(chances / (1 - chances)), atol=1e-4)
    if scorecard:
        assert points.drop(columns="points_base").abs().max().max() <= 0.3
        assert scored["probability"].between(scored["low"] - 1e-9, scored["high"] + 1e-9).all()
