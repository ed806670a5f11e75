import torch

from flwr_vfl.defenses.numerical.envelope import Envelope


def rows(count, seed):
    """Embeddings whose first number is the target, and whose second has one far row."""
    embeddings = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    embeddings[0, 1] = 50
    return embeddings


def test_a_far_row_leaves_no_room_for_a_lie_about_a_regressions_target():
    train, lie = rows(5000, 0), torch.tensor([[20.0, 0, 0, 0]])
    mask = torch.ones(5000, 1, dtype=torch.bool)
    plain, narrowed = Envelope([4]), Envelope([4])
    plain.fit(train, mask)
    narrowed.fit(train, mask, train[:, 0])
    assert plain(lie) < 1 < narrowed(lie)
    assert (narrowed(2 * rows(5000, 1)) < 1).all()


def test_a_constant_target_changes_nothing():
    train, mask = rows(500, 0), torch.ones(500, 1, dtype=torch.bool)
    plain, narrowed = Envelope([4]), Envelope([4])
    plain.fit(train, mask)
    narrowed.fit(train, mask, torch.ones(500))
    torch.testing.assert_close(narrowed(train), plain(train))


def test_a_long_upper_tail_leaves_no_room_below():
    train, envelope = rows(5000, 0).exp().clamp_max(50), Envelope([4])
    envelope.fit(train, torch.ones(5000, 1, dtype=torch.bool), train[:, 0])
    high, low = envelope(torch.tensor([[60.0, 1, 1, 1], [-20.0, 1, 1, 1]]))
    assert high < 1 < low
