import numpy as np
import pytest

from flwr_vfl.data.features.layout import Column
from flwr_vfl.learners.estimator import Problem
from flwr_vfl.learners.trees import BoostedTrees


@pytest.mark.parametrize(
    ("share", "settings", "rate"),
    [(0.5, {}, 0.25), (0.01, {}, 0.1), (0.5, {"learning_rate": 0.3}, 0.3)],
)
def test_trees_take_longer_steps_only_with_many_rows_of_every_class(share, settings, rate):
    rows = 150_000
    targets = (np.arange(rows) < share * rows).astype(float)[:, None]
    noise = np.random.default_rng(0).normal(size=(rows, 1))
    problem = Problem(noise, targets, np.zeros((rows, 1)), np.ones(rows), "logistic", 0)
    trees = BoostedTrees([Column("x", 0, 1)], {}, **settings)
    trees.fit(problem, problem.take(np.arange(rows - 100, rows)))
    assert f"[learning_rate: {rate}]" in bytes(trees.state_dict()["boosters"]).decode()
