import pytest
import torch

from flwr_vfl import train
from tests.federations import party_weights, tables

CHANGES = {
    "values": lambda frame: frame.assign(x0=frame["x1"] ** 3, x2=frame["x2"][::-1].to_numpy()),
    "ids": lambda frame: frame.assign(id=[f"{row + 30:05d}" for row in range(len(frame))])[::2],
}


def weights_of_the_others(out, change=lambda frame: frame, **settings):
    keys = tables(120)
    # Only 'c' holds the last rows, so its ids also decide which rows anyone holds.
    a, b, c = keys["parties"].values()
    keys["parties"] = {"a": a[:100], "b": b[10:90], "c": change(c)}
    train(**keys, out=out, seed=0, rounds=4, early_stopping=1, batch_size=32, **settings)
    return [party_weights(out, name) for name in "ab"]


@pytest.mark.parametrize(
    "settings",
    [{}, {"schedule": "epoch"}, {"schedule": "batch", "defense": "none", "hooks": ["quarantine"]}],
    ids=["default", "epoch", "batch"],
)
@pytest.mark.slow
def test_one_party_cannot_move_another_by_a_single_bit(tmp_path, settings, quick):
    before = weights_of_the_others(tmp_path / "before", **settings)
    for name, change in CHANGES.items():
        after = weights_of_the_others(tmp_path / name, change, **settings)
        torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.slow
def test_without_quarantine_it_can(tmp_path, quick):
    before = weights_of_the_others(tmp_path / "before", defense="none", schedule="epoch")
    for name, change in CHANGES.items():
        after = weights_of_the_others(tmp_path / name, change, defense="none", schedule="epoch")
        with pytest.raises(AssertionError, match="not equal"):
            torch.testing.assert_close(after, before, rtol=0, atol=0)
