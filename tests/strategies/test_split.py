"""The split, which parties see, says nothing of labels or weights."""

import numpy as np
import pandas as pd
import pytest

from flwr_vfl import predict, train
from flwr_vfl.data.labels.reading import read_labels
from flwr_vfl.data.labels.splitting import TEST, TRAIN, VALIDATION
from flwr_vfl.errors import InputError
from flwr_vfl.model_settings import StrategySettings
from flwr_vfl.simulation.job import Job, rows_of
from flwr_vfl.strategies.rows import JobRows


def split_of(frame, is_old=False, **keys):
    settings = StrategySettings.parse({"target": "y"} | keys, "the test")
    rows = JobRows(read_labels(frame, settings), settings, bytes(32), is_old=is_old)
    return pd.Series(rows.split.numpy(), rows.ids)


def test_a_row_keeps_its_side_whatever_the_labels_weights_and_other_rows():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": range(600), "y": rng.random(600) < 0.1})
    first = split_of(frame[:400])
    changed = frame.assign(y=rng.normal(size=600), w=rng.integers(3, size=600))
    second = split_of(changed, weight="w", dataset="later", label_epsilon=1)
    assert len(second) == 600
    assert (second[first.index] == first).all()


def test_a_group_falls_on_one_side():
    frame = pd.DataFrame({"id": range(900), "y": [0, 1] * 450, "person": np.arange(900) // 6})
    split = split_of(frame, group="person")
    sides = split.groupby(split.index.astype(int) // 6)
    assert sides.nunique().max() == 1
    assert set(split) == {TRAIN, VALIDATION, TEST}
    with pytest.raises(InputError, match="Keep one"):
        split_of(frame.assign(part="train"), group="person", split_column="part")


def test_an_old_checkpoint_has_its_rows_and_its_dates_as_they_were():
    days = [*pd.date_range("2024-01-01", periods=80).astype(str), *["9999-12-31"] * 20]
    frame = pd.DataFrame({"id": range(100, 200), "y": [0, 1] * 50, "day": days, "w": range(100)})
    keys = {"weight": "w", "split_column": "day"}
    new, old = split_of(frame, **keys), split_of(frame, True, **keys)
    assert (len(new), set(new[-20:])) == (100, {TRAIN})
    assert (len(old), set(old[-20:])) == (99, {TEST})


@pytest.mark.parametrize("keys", [{}, {"scorecard": True}, {"schedule": "epoch", "rounds": 2}])
@pytest.mark.parametrize("part", [TRAIN, VALIDATION, TEST])
def test_a_rare_class_may_fall_wholly_into_one_part(tmp_path, part, keys):
    bank = pd.DataFrame({"id": range(100, 220), "x": np.random.default_rng(0).normal(size=120)})
    keys = keys | {"target": "y", "parties": {"bank": bank}, "out": tmp_path / "model", "seed": 0}
    labels = bank[["id"]].assign(y=[0, 1] * 60)
    split = rows_of(Job.parse(keys | {"labels": labels}, "the test")).split.numpy()
    labels["y"] = labels.index.isin(np.flatnonzero(split == part)[:3]).astype(int)
    metrics = train(labels=labels, **keys)
    assert list(metrics["split"].values()) == np.bincount(split).tolist()
    assert any("no training row has the class" in n for n in metrics["notes"]) == (part != TRAIN)
    assert 0 < predict(keys["out"], {"bank": bank}).probability.mean() < 0.2
