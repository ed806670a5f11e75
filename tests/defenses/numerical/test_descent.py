import pytest
import torch

from flwr_vfl.defenses.numerical.autoencoder import Autoencoder, LinearAutoencoder
from flwr_vfl.defenses.numerical.descent import block_norms, purify
from flwr_vfl.randomness import seeded

WIDTHS = [3, 4, 2, 5, 3]


@pytest.fixture(autouse=True)
def _seed():
    with seeded(0):
        yield


def planted(dtype=torch.float64):
    """Return an exact autoencoder of a plane, 20 rows of the plane, and a full mask.

    Each block of any vector in the plane has the same norm, so every majority of the blocks
    outweighs the rest, which is Theorem 3's condition.
    """
    span = torch.cat([torch.linalg.qr(torch.randn(width, 2, dtype=dtype)).Q for width in WIDTHS])
    autoencoder = LinearAutoencoder(sum(WIDTHS), 2).to(dtype)
    autoencoder.encoder.span.data.copy_(span)
    return autoencoder, torch.randn(20, 2, dtype=dtype) @ span.T, torch.ones(20, 5).bool()


def test_block_norms_by_hand():
    residual = torch.tensor([[3.0, 4.0, 0.0], [0.0, 0.0, -2.0]], requires_grad=True)
    norms = block_norms(residual, [2, 1])
    norms.sum().backward()
    assert norms.tolist() == [[5.0, 0.0], [0.0, 2.0]]
    torch.testing.assert_close(residual.grad, torch.tensor([[0.6, 0.8, 0.0], [0.0, 0.0, -1.0]]))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-7)])
@pytest.mark.slow
def test_theorem_3_features_are_recovered_exactly_under_corrupted_blocks(dtype, tolerance):
    autoencoder, clean, mask = planted(dtype)
    sent = clean.clone()
    sent[:5, :7] = 100 * torch.randn(5, 7)
    sent[5:10, :7] = 10 * clean[:5, :7]
    # Threat model C: one party lies and another is absent.
    sent[10:, :3], sent[10:, -3:], mask[10:, -1] = -5 * clean[10:, :3], torch.nan, False
    with torch.no_grad():
        assert (purify(autoencoder, sent, WIDTHS, mask) - clean).abs().max() < tolerance
    assert (purify(autoencoder, sent, WIDTHS, mask, steps=2) - clean).abs().max() > 1


@pytest.mark.slow
def test_beyond_theorem_3_a_colluding_majority_chooses_the_result():
    autoencoder, clean, mask = planted()
    sent = torch.cat([-clean[:, :9], clean[:, 9:]], dim=1)
    assert (purify(autoencoder, sent, WIDTHS, mask) + clean).abs().max() < 1e-7


def test_theorem_4_features_are_recovered_exactly_from_any_one_block():
    autoencoder, clean, _ = planted()
    mask = torch.eye(5).bool().repeat(4, 1)
    assert (purify(autoencoder, clean, WIDTHS, mask) - clean).abs().max() < 1e-7


@pytest.mark.slow
def test_beyond_theorem_4_a_block_narrower_than_the_subspace_fits_the_wrong_features():
    autoencoder = LinearAutoencoder(sum(WIDTHS), 4).double()
    clean = autoencoder(torch.randn(20, sum(WIDTHS)).double()).detach()
    purified = purify(autoencoder, clean, WIDTHS, torch.eye(5).bool()[[2] * 20])
    assert (purified - clean)[:, 7:9].abs().max() < 1e-6
    assert (purified - clean).norm() > 0.3 * clean.norm()


def test_the_papers_two_steps_by_hand():
    identity = LinearAutoencoder(3, 3).double()
    sent, mask = torch.tensor([[3.0, 4.0, -9.0]]).double(), torch.ones(1, 2).bool()
    purified = purify(identity, sent, [2, 1], mask, steps=2, start=torch.zeros_like(sent))
    torch.testing.assert_close(purified, torch.tensor([[0.012, 0.016, -0.02]]).double())


@pytest.mark.parametrize("steps", [2, pytest.param(None, marks=pytest.mark.slow)])
def test_a_row_does_not_depend_on_the_others(steps):
    autoencoder, clean, mask = planted()
    sent = clean + torch.randn_like(clean)
    sent[3:] *= 1000
    mask[-1] = False
    together = purify(autoencoder, sent, WIDTHS, mask, steps=steps)
    torch.testing.assert_close(
        purify(autoencoder, sent[:3], WIDTHS, mask[:3], steps=steps), together[:3]
    )
    assert together.isfinite().all()
    assert not together.requires_grad
    assert autoencoder.encoder.span.grad is None
    assert purify(autoencoder, sent[:0], WIDTHS, mask[:0], steps=steps).shape == (0, 17)


def test_unrolled_steps_have_the_true_gradient():
    autoencoder = Autoencoder(4, 8, 2).double()
    mask = torch.tensor([[True, True], [True, False]])
    sent = torch.randn(2, 4).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda h: purify(autoencoder, h, [2, 2], mask, steps=3), sent)


@pytest.mark.slow
def test_the_converged_gradient_matches_finite_differences_for_a_linear_decoder():
    autoencoder, clean, mask = planted()
    mask[:10, 1] = False
    sent, direction = clean + torch.randn_like(clean), torch.randn_like(clean)
    shifted = torch.cat([sent + 1e-3 * direction, sent - 1e-3 * direction])
    ahead, behind = purify(autoencoder, shifted, WIDTHS, mask.repeat(2, 1)).chunk(2)
    purify(autoencoder, sent.requires_grad_(), WIDTHS, mask)[:, 0].sum().backward()
    expected = (ahead - behind)[:, 0] / 2e-3
    assert expected.abs().mean() > 0.1
    torch.testing.assert_close((sent.grad * direction).sum(dim=1), expected, atol=5e-3, rtol=0)
