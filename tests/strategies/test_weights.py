"""Sample weights, and the split by date."""

import numpy as np
import pandas as pd
import pytest

from flwr_vfl import predict, train
from flwr_vfl.data.labels.reading import read_labels
from flwr_vfl.data.labels.splitting import TEST, TRAIN, VALIDATION, split_by_date
from flwr_vfl.data.options import LabelOptions
from flwr_vfl.errors import InputError
from tests.federations import party_weights, tables


def labels_with(column, **options):
    frame = pd.DataFrame({"id": list("abcd"), "y": [0, 1, 0, 1], "c": column})
    return read_labels(frame, LabelOptions(target="y", **options))


def test_a_weight_is_no_feature_and_a_row_of_weight_zero_stays():
    labels = labels_with([1, 2.5, 0, 1], weight="c")
    assert (labels.features, labels.unlabelled) == (None, 0)
    assert dict(zip(labels.ids, labels.weights, strict=True)) == {"a": 1, "b": 2.5, "c": 0, "d": 1}
    assert "1 rows have a weight of 0" in labels.notes[0]


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        ([1, -1, 1, 1], {"weight": "c"}, "is -1 on row"),
        ([1, None, 1, 1], {"weight": "c"}, "is missing on row"),
        ([1, np.inf, 1, 1], {"weight": "c"}, "finite weight"),
        (["1", "heavy", "1", "1"], {"weight": "c"}, "'heavy' in column 'c'"),
        ([0, 0, 0, 0], {"weight": "c"}, "is 0 in every"),
        ([1, 0, 1, 0], {"weight": "c"}, "only one class"),
        ([1, 1e300, 1, 1], {"weight": "c"}, "a ratio above"),
        ([1, 1, 1, 1], {"weight": "other"}, "weight column"),
        (["2024-01-05", "soon", "2024-02-01", "2024-03-01"], {"split_column": "c"}, "'soon'.*date"),
        (["2024-01-05", None, "2024-02-01", "2024-03-01"], {"split_column": "c"}, "a date such"),
        ([0, 1, 2, 0], {"split_column": "c"}, "test, or else a date"),
        (["1/2/2024", "2/3/2024", "3/4/2024", "4/5/2024"], {"split_column": "c"}, "date_order"),
    ],
)
def test_bad_weights_and_dates_are_refused(column, options, message):
    with pytest.raises(InputError, match=message):
        labels_with(column, **options)


@pytest.mark.parametrize(
    "column",
    [
        ["2024-03-01", "2023-12-31", "2024-01-15T08:00", "2024-01-15T09:00"],
        ["01/03/2024", "31/12/2023", "15/01/2024", "16/01/2024"],
        [202403, 202312, 202401, 202402],
        [2024, 2019, 2020, 2021],
        pd.to_datetime(["2024-03-01", "2023-12-31", "2024-01-15", "2024-01-16"]),
    ],
)
def test_dates_are_read_in_their_order(column):
    labels = labels_with(column, split_column="c")
    assert (list(labels.dates.argsort()), labels.features) == ([1, 2, 3, 0], None)


@pytest.mark.parametrize("distinct", [3, 4, 12, 1000])
def test_a_split_by_date_holds_out_the_latest_rows(distinct):
    dates = np.random.default_rng(0).integers(distinct, size=2000).astype(float)
    split = split_by_date(dates, 0.1, 0.2)
    train, validation, test = (dates[split == part] for part in (TRAIN, VALIDATION, TEST))
    assert train.max() < validation.min() <= validation.max() < test.min()
    assert abs(len(test) / 2000 - 0.2) < 0.6 / distinct + 0.002


def test_a_split_by_date_needs_a_date_for_each_part():
    dates = np.array([1.0, 2, 2, 1])
    assert list(split_by_date(dates, 0, 0.2)) == [TRAIN, TEST, TEST, TRAIN]
    with pytest.raises(InputError, match="2 different date"):
        split_by_date(dates, 0.1, 0.2)


@pytest.mark.parametrize("schedule", ["epoch", "batch"])
@pytest.mark.slow
def test_weights_set_the_rate_that_the_model_predicts(tmp_path, schedule):
    keys = tables(600, parties="a")
    keys["parties"]["a"].iloc[:, 1:] = np.random.default_rng(1).normal(size=(600, 4))
    days = pd.date_range("2020-01-01", periods=600)
    keys["labels"] = keys["labels"].assign(w=1 + 3 * keys["labels"].y, day=days)
    settings = {"schedule": schedule, "defense": "none", "rounds": 8, "learning_rate": 0.02}
    metrics = train(**keys, **settings, weight="w", split_column="day", out=tmp_path, seed=0)
    assert predict(tmp_path, keys["parties"]).probability.mean() == pytest.approx(0.8, abs=0.07)
    assert metrics["test"]["accuracy"] > 0.7
    assert metrics["periods"]["test"] == [str(days[480].date()), str(days[-1].date())]


@pytest.mark.slow
def test_weights_reach_the_parties_unless_the_labels_are_protected(tmp_path, quick):
    keys = tables(120, parties="a")
    keys["labels"]["w"] = 1 + 3 * keys["labels"].y

    def differ(name, **settings):
        learnt = []
        for index, use in enumerate(({"weight": "w"}, {"columns": {"w": "ignore"}})):
            out = tmp_path / f"{name}{index}"
            train(
                **keys,
                **use,
                **settings,
                defense="none",
                rounds=1,
                early_stopping=0,
                out=out,
                seed=0,
            )
            learnt.append(party_weights(out, "a"))
        return any(not value.equal(learnt[1][key]) for key, value in learnt[0].items())

    assert differ("open")
    assert not differ("protected", label_epsilon=2.0)
