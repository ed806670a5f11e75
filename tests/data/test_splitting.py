import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flwr_vfl.data.labels.splitting import TEST, TRAIN, split_rows
from flwr_vfl.errors import InputError


def test_sorted_classes_are_each_split_in_the_same_shares():
    strata = np.repeat([5, 9], [900, 100])
    split = split_rows(1000, strata, 0.1, 0.2, b"key")
    assert split.dtype == np.int8
    assert np.bincount(split[:900]).tolist() == [630, 90, 180]
    assert np.bincount(split[900:]).tolist() == [70, 10, 20]
    assert np.flatnonzero(split == TEST).mean() == pytest.approx(500, abs=60)


def test_the_key_alone_decides():
    first, again, other = (split_rows(100, None, 0.1, 0.2, key) for key in (b"a", b"a", b"b"))
    assert (first == again).all()
    assert (first != other).any()


def test_three_rows_give_one_of_each_and_no_share_gives_none():
    assert sorted(split_rows(3, None, 0.1, 0.8, b"key")) == [0, 1, 2]
    assert (split_rows(9, None, 0, 0, b"key") == TRAIN).all()


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 9), max_size=60), st.floats(0, 0.49), st.floats(0, 0.49))
def test_every_class_keeps_a_training_row(strata, validation, test):
    strata = np.array(strata, int)
    split = split_rows(len(strata), strata, validation, test, b"key")
    assert set(strata[split == TRAIN]) == set(strata)


def test_shares_must_leave_rows_for_training():
    with pytest.raises(InputError, match="below 1"):
        split_rows(10, None, 0.5, 0.5, b"key")
