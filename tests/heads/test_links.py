"""Prices and claims: a regression's loss and link, from training to the predictions."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import mean_tweedie_deviance, r2_score

from flwr_vfl import predict, train
from flwr_vfl.errors import InputError
from flwr_vfl.models.task import Link

RNG = np.random.default_rng(0)
X = RNG.normal(size=(5000, 2)).round(2)
PARTIES = {name: pd.DataFrame({"id": range(5000), "x": X[:, i]}) for i, name in enumerate("ab")}
NEW = {name: frame[2500:] for name, frame in PARTIES.items()}
PRICES = 1000 * np.exp(0.6 * X.sum(1) + 0.05 * RNG.normal(size=5000))
CLAIMS = RNG.poisson(np.exp(0.7 * X.sum(1) - 1.5)) * RNG.gamma(4, 250, 5000)


def fit(out, y, **keys):
    labels = pd.DataFrame({"id": range(2500), "y": y[:2500]})
    return train(labels=labels, target="y", parties=PARTIES, out=out, seed=0, **keys)


@pytest.mark.parametrize("loss", ["poisson", "tweedie", "gamma"])
def test_a_loss_is_half_the_deviance_up_to_a_constant(loss):
    link, y = Link(loss, (-2.0,)), torch.tensor([[0.5], [1.0], [4.0]]).double()
    first, second = torch.zeros_like(y), torch.tensor([[-1.0], [0.3], [1.0]]).double()
    gap = (link.losses(first, 2 * y - 2) - link.losses(second, 2 * y - 2)).mean()
    deviances = [mean_tweedie_deviance(y, s.exp(), power=link.power) for s in (first, second)]
    assert 2 * gap == pytest.approx(deviances[0] - deviances[1])
    assert Link.from_state(link.state()) == link


def test_prices_multiply_and_their_points_and_intervals_are_exact_in_logarithms(tmp_path):
    assert fit(tmp_path, PRICES, scorecard=True, max_influence=1.5)["loss"] == "poisson"
    scored = predict(tmp_path, NEW, explain=True, certify=True)
    assert r2_score(PRICES[2500:], scored.prediction) > 0.85
    points = scored[["points_a", "points_b"]]
    np.testing.assert_allclose(
        np.exp(scored.points_base + points.sum(axis=1)), scored.prediction, 1e-4
    )
    assert 1.4 < points.abs().max().max() <= 1.5
    rise, fall = (points.max() - points).max(axis=1), (points - points.min()).max(axis=1)
    np.testing.assert_allclose(scored.high, scored.prediction * np.exp(rise), 1e-3)
    np.testing.assert_allclose(scored.low, scored.prediction * np.exp(-fall), 1e-3)


def test_amounts_that_add_up_keep_the_identity(tmp_path):
    assert fit(tmp_path, 10 + 1.5 * X.clip(-3, 3).sum(1), scorecard=True)["loss"] == "squared"


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"scorecard": True, "loss": "squared"},
        {"scorecard": True, "loss": "tweedie"},
        {"schedule": "epoch", "defense": "none", "rounds": 2},
    ],
)
def test_claims_are_never_priced_below_zero_and_add_up(tmp_path, keys):
    metrics = fit(tmp_path, CLAIMS, **keys)
    prices = predict(tmp_path, PARTIES).prediction
    assert prices.min() >= 0
    assert prices[:2500].mean() == pytest.approx(CLAIMS[:2500].mean(), rel=0.1)
    assert r2_score(CLAIMS[2500:], prices[2500:]) > 0.1
    assert metrics["loss"] == keys.get("loss", metrics["loss"])
    assert not [note for note in metrics["notes"] if "guessing" in note]


@pytest.mark.parametrize(
    ("y", "loss", "words"),
    [
        (CLAIMS, "gamma", "above 0, and 'y' has 0"),
        (X[:, 0], "poisson", "of 0 or more"),
        (X[:, 0] > 0, "poisson", "is for regressions"),
    ],
)
def test_a_loss_that_does_not_suit_the_target_is_refused(tmp_path, y, loss, words):
    with pytest.raises(InputError, match=words):
        fit(tmp_path, y, loss=loss)
