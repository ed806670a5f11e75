import os

import pytest
import torch

from flwr_vfl.clients.store import Store
from flwr_vfl.protocol.refusals import RefusedError


def test_each_store_draws_its_own_secret_once(tmp_path):
    first, again, other = (Store(tmp_path / name).secret for name in ("a", "a", "b"))
    assert first == again != other
    assert len(first) == 32


def test_a_line_torn_by_a_crash_costs_no_other(tmp_path):
    store = Store(tmp_path)
    store.log("release", rows=1)
    with store.files.log.open("a") as file:
        file.write('{"time": "2')
    store.log("release", rows=2)
    assert [entry["rows"] for entry in store.read_log("release")] == [1, 2]


def test_old_matches_are_forgotten(tmp_path):
    store = Store(tmp_path)
    store.save_match("0ld", {}, torch.arange(2))
    os.utime(tmp_path / "matches" / "0ld.safetensors", (1, 1))
    store.save_match("fee", {}, torch.arange(3))
    assert store.load_match("fee")[1].tolist() == [0, 1, 2]
    with pytest.raises(RefusedError, match="no match 0ld"):
        store.load_match("0ld")
