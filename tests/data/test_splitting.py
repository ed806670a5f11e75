import numpy as np
import pytest

from flwr_vfl.data.labels.splitting import TRAIN, split_by_id

IDS = [f"row {i}" for i in range(20_000)]


def test_the_parts_get_their_shares():
    split = split_by_id(IDS, 0.1, 0.2, b"key")
    assert split.dtype == np.int8
    assert np.bincount(split) / len(IDS) == pytest.approx([0.7, 0.1, 0.2], abs=0.01)


def test_the_key_and_the_id_alone_decide():
    whole = split_by_id(IDS, 0.1, 0.2, b"a")
    assert (split_by_id(IDS[::-7], 0.1, 0.2, b"a") == whole[::-7]).all()
    assert (split_by_id(IDS, 0.1, 0.2, b"b") == whole).mean() == pytest.approx(0.54, abs=0.02)


def test_no_share_gives_no_row_and_some_row_is_always_trained_on():
    assert (split_by_id(IDS[:99], 0, 0, b"key") == TRAIN).all()
    assert all(TRAIN in split_by_id(IDS[:2], 0.3, 0.6, bytes([key])) for key in range(20))
