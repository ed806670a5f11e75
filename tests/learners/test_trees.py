import ctypes
import runpy
import sys

import numpy as np
import pandas as pd
import pytest

from flwr_vfl.data.features.layout import Column
from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.errors import InputError
from flwr_vfl.learners import tree_parameters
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


def fitted(columns, inputs, log_odds, monotone=None, **settings):
    labels = np.random.default_rng(1).logistic(size=len(inputs)) < log_odds
    rows = len(inputs)
    targets = labels[:, None].astype(float)
    problem = Problem(inputs, targets, np.zeros((rows, 1)), np.ones(rows), "logistic", 0)
    trees = BoostedTrees(columns, monotone or {}, **settings)
    trees.fit(problem.take(np.arange(rows // 4, rows)), problem.take(np.arange(rows // 4)))
    return trees


def stored_text(**settings):
    x = np.random.default_rng(0).normal(size=(1000, 1))
    trees = fitted([Column("x", 0, 1)], x, 3 * x[:, 0], **settings)
    return bytes(trees.state_dict()["boosters"]).decode()


def test_an_alias_is_applied_as_its_main_name_is():
    text = stored_text(min_child_samples=77, n_estimators=3, subsample=0.5)
    assert text == stored_text(min_data_in_leaf=77, num_iterations=3, bagging_fraction=0.5)
    assert all(part in text for part in ("[min_data_in_leaf: 77]", "[bagging_freq: 1]", "Tree=2"))
    assert "Tree=3" not in text


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_leafs": 3}, "Did you mean 'num_lea"),
        ({"monotone_constraints": [1]}, "under 'monotone'"),
        ({"n_jobs": 4}, "cannot be set"),
        ({"eta": 0.1, "learning_rate": 0.2}, "set twice"),
        ({"num_leaves": "many"}, "LightGBM refused"),
    ],
)
def test_a_parameter_that_would_not_be_applied_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        stored_text(**settings)


def test_the_stored_text_is_the_same_on_any_number_of_threads(monkeypatch):
    texts = set()
    for threads in (1, 2):
        monkeypatch.setattr("torch.get_num_threads", lambda threads=threads: threads)
        texts.add(stored_text())
    assert len(texts) == 1


def test_on_macos_lightgbm_gets_one_thread_and_a_missing_library_is_explained(monkeypatch):
    library, limit = tree_parameters.lightgbm.basic._LIB, ctypes.c_int()
    monkeypatch.setattr(sys, "platform", "darwin")
    try:
        runpy.run_path(tree_parameters.__file__)
        library.LGBM_GetMaxThreads(ctypes.byref(limit))
    finally:
        library.LGBM_SetMaxThreads(-1)
    assert limit.value == 1

    class WithoutOpenMp:
        def find_spec(self, name, *_):
            raise OSError("Library not loaded: @rpath/libomp.dylib")

    monkeypatch.delitem(sys.modules, "lightgbm")
    monkeypatch.setattr(sys, "meta_path", [WithoutOpenMp()])
    with pytest.raises(InputError, match="brew install libomp"):
        runpy.run_path(tree_parameters.__file__)


def test_trees_tell_codes_apart_and_keep_the_order_of_the_other_values():
    rng = np.random.default_rng(0)
    x, kind, merchant = (
        rng.normal(size=5000),
        rng.integers(4, size=5000),
        rng.integers(300, size=5000),
    )
    frame = pd.DataFrame(
        {
            "id": range(5000),
            "ratio": np.choose(kind, [x, x, -999, -978]),
            "merchant": [f"M{number}" for number in merchant],
        }
    )
    table = read_table(frame, options := ReadOptions(placeholders=(-999, -978)))
    columns = Preprocessor.fit(table, np.arange(5000), options)
    inputs = columns.transform(table)
    effects = np.choose(kind, [x, x, 2, -2]), 1.5 * rng.normal(size=300)[merchant]
    trees = fitted(columns.layout, inputs, sum(effects), {"ratio": 1})
    parts = trees.contributions(inputs)[:, 0]
    assert np.corrcoef(parts[:, 0], effects[0])[0, 1] > 0.9
    assert np.corrcoef(parts[:, 1], effects[1])[0, 1] > 0.7
    assert np.ptp(trees.predict(inputs)[:, 0] - parts.sum(1)) < 1e-6
