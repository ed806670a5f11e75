import datetime
import decimal

import datasets
import numpy as np
import pandas as pd
import pytest

from flwr_vfl.data.labels.reading import read_labels
from flwr_vfl.data.options import LabelOptions, ReadOptions
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.errors import InputError

X = np.arange(60) % 3
MONTHS = pd.period_range("2020-01", periods=3, freq="M")
READ = {
    "bins": pd.cut(X, 3),
    "bins with gaps": pd.cut(X, [0, 1, 2]),
    "bins of dates": pd.cut(pd.to_datetime(X, unit="D"), 3),
    "intervals": pd.arrays.IntervalArray.from_arrays(X, X + 1),
    "periods": MONTHS[X],
    "categories of periods": pd.Categorical(MONTHS[X]),
    "mixed categories": pd.Categorical([["a", 1, 2.5][i] for i in X]),
    "sparse": pd.arrays.SparseArray(X),
    "durations": pd.to_timedelta(X, unit="D"),
    "zoned": pd.to_datetime(X, unit="D").tz_localize("UTC"),
    "times": [datetime.time(i) for i in X],
    "decimals": [decimal.Decimal(int(i)) / 4 for i in X],
    "half precision": X.astype("f2"),
    "complex": X + 1j,
    "nullable": pd.array([[None, 1, 2][i] for i in X], "Int64"),
    "broken text": pd.Series([f"\ud800{i}" for i in X], dtype=object),
}
UNUSABLE = {
    "lists": [[i] for i in X],
    "records": [{"a": i} for i in X],
    "bytes": [b"\xff%d" % i for i in X],
    "categories of tuples": pd.Categorical([(i, 1) for i in X]),
}


@pytest.mark.parametrize("kind", READ)
def test_every_flat_dtype_keeps_its_distinct_values(fit, kind):
    frame = pd.DataFrame({"id": range(60), "v": READ[kind]})
    table = read_table(frame, ReadOptions())
    assert len(np.unique(fit(table).transform(table), axis=0)) == 3
    assert len(np.unique(read_labels(frame, LabelOptions(target="v")).values)) == len(
        set(frame["v"].dropna())
    )


@pytest.mark.parametrize("kind", UNUSABLE)
def test_any_other_is_left_out_or_refused_by_name(kind):
    frame = pd.DataFrame({"id": range(60), "v": UNUSABLE[kind]})
    assert "Column 'v' is left out" in read_table(frame, ReadOptions()).notes[0]
    with pytest.raises(InputError, match="the column 'v' holds"):
        read_labels(frame, LabelOptions(target="v"))


def test_a_bin_is_spelt_as_pandas_prints_it_with_or_without_gaps():
    for values in ([1, 2], [1, 2, 9]):
        frame = pd.DataFrame({"id": values, "v": pd.cut(values, [0, 1, 2])})
        assert read_labels(frame, LabelOptions(target="v")).target.classes == ("(0, 1]", "(1, 2]")


def test_float32_ids_that_lost_digits_are_refused():
    frame = pd.DataFrame({"id": np.float32([123456789, 223456789]), "v": [1, 2]})
    with pytest.raises(InputError, match="rounds their last digits"):
        read_table(frame, ReadOptions())


def test_a_hugging_face_dataset_reads_as_its_frame():
    frame = pd.DataFrame({"id": ["007", "8", "9"], "age": [31, 45, 52], "y": ["a", "b", "a"]})
    dataset = datasets.Dataset.from_pandas(frame).select([2, 0, 1]).with_format("torch")
    assert (
        read_table(dataset, ReadOptions()).digest()
        == read_table(frame.iloc[[2, 0, 1]], ReadOptions()).digest()
    )
    assert list(read_labels(dataset, LabelOptions(target="y")).values) == [0, 1, 0]
    numbered = read_table(dataset.remove_columns("id"), ReadOptions())
    assert list(numbered.ids) == ["0", "1", "2"]
    assert "rows' numbers are the ids" in numbered.notes[0]
