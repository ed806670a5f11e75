import numpy as np
import pandas as pd
import pytest

from flwr_vfl.data.labels.groups import group_column
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.reading import read_table


def sizes(column, kind=None):
    table = read_table(pd.DataFrame({"id": range(len(column)), "c": column}), ReadOptions())
    names, codes = group_column(table, "c", np.arange(len(column)), kind)
    return [(names[code], count) for code, count in enumerate(np.bincount(codes)) if count]


def test_spellings_are_merged_and_a_rare_value_is_not_named():
    column = ["North"] * 25 + ["north "] * 10 + ["East"] * 30 + ["Ada Lovelace"] + [None] * 2
    assert sizes(column) == [("East", 30), ("North", 35), ("(other)", 1), ("(missing)", 2)]


def test_a_few_numbers_are_categories_in_their_order():
    assert sizes([10, 9, 2] * 30) == [("2", 30), ("9", 30), ("10", 30)]
    assert len(sizes(list(range(20)) * 30, "category")) == 20


@pytest.mark.parametrize(
    ("column", "first"),
    [
        (list(range(1000, 1100)), "up to 1,019.8"),
        ([f"${value:,}.00" for value in range(1000, 1100)], "up to 1,019.8"),
        (pd.date_range("2024-01-01", periods=100).strftime("%d/%m/%Y"), "up to 2024-01-20"),
    ],
)
def test_many_numbers_or_dates_are_cut_into_fifths(column, first):
    found = sizes(column)
    assert (found[0][0], [count for _, count in found]) == (first, [20] * 5)


def test_a_column_that_is_mostly_one_number_keeps_the_rest_apart():
    assert sizes([0] * 200 + list(range(1, 20))) == [("up to 0", 200), ("over 0", 19)]
