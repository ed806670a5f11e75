import pytest
import torch
from torch.nn.functional import normalize

from flwr_vfl.defenses.numerical.autoencoder import (
    Autoencoder,
    LinearAutoencoder,
    fit_robust_autoencoder,
)
from flwr_vfl.defenses.numerical.descent import purify
from flwr_vfl.randomness import seeded

WIDTHS = [4] * 6


@pytest.fixture(autouse=True)
def _seed():
    with seeded(0):
        yield


def fit(autoencoder, rows, mask=None, **settings):
    mask = torch.ones(len(rows), 6, dtype=torch.bool) if mask is None else mask
    generator = torch.Generator().manual_seed(0)
    return fit_robust_autoencoder(autoencoder, rows, WIDTHS, mask, generator=generator, **settings)


def planted(corrupted, scale):
    """Return 400 unit rows of a plane, the first few replaced by a cluster, and its basis."""
    basis = torch.linalg.qr(torch.randn(24, 2, dtype=torch.float64)).Q.T
    rows = normalize(torch.randn(400, 2).double()) @ basis
    rows[:corrupted] = scale * normalize(torch.randn(24) + 0.1 * torch.randn(corrupted, 24))
    return rows, basis


@pytest.mark.slow
def test_theorem_2_a_planted_subspace_is_recovered_under_corrupted_samples():
    rows, basis = planted(12, 1.0)
    rows[:6] *= 100
    autoencoder = LinearAutoencoder(24, 2).double()
    low_rank = fit(autoencoder, rows)
    principal = torch.linalg.svd(rows, full_matrices=False).Vh[:2]
    assert (basis @ principal.T @ principal - basis).norm() > 0.5
    assert (autoencoder(basis) - basis).norm() < 1e-6
    assert (low_rank - low_rank @ basis.T @ basis).abs().max() < 1e-6
    assert (low_rank - rows)[12:].abs().max() < 1e-6


@pytest.mark.slow
def test_beyond_theorem_2_many_corrupted_samples_take_over_the_subspace():
    rows, basis = planted(240, 5.0)
    autoencoder = LinearAutoencoder(24, 2).double()
    fit(autoencoder, rows)
    assert (autoencoder(basis) - basis).norm() > 0.5


@pytest.mark.slow
def test_a_curved_manifold_is_learnt_despite_poisoned_rows_and_absent_blocks():
    clean = (torch.randn(2000, 3) @ torch.randn(3, 24)).tanh()
    rows = clean + 0.05 * torch.randn_like(clean)
    rows[:40, :4] = 10.0
    mask = torch.rand(2000, 6) > 0.15
    mask[:40], mask[-1] = True, False
    absent = ~mask.repeat_interleave(4, dim=1)
    autoencoder = Autoencoder(24, 64, 6)
    with torch.no_grad():
        low_rank = fit(autoencoder, rows.masked_fill(absent, torch.nan), mask)
    assert (autoencoder(clean) - clean).square().mean() < 0.02
    assert (low_rank - clean)[absent].square().mean() < 0.1
    assert low_rank[:40].abs().max() < 3
    purified = purify(autoencoder, rows[:40], WIDTHS, mask[:40])
    assert (purified - clean[:40]).square().mean() < 0.1


def test_the_papers_settings_lower_the_error_and_move_outliers_most():
    rows = 2 * torch.randn(128, 2) @ torch.randn(2, 24)
    rows[:3] += 3 * torch.randn(3, 24)
    autoencoder = Autoencoder(24, 16, 2)
    moved = (fit(autoencoder, rows, paper=True) - rows).norm(dim=1)
    assert (autoencoder(rows) - rows)[3:].square().mean() < 0.1 * rows[3:].square().mean()
    assert moved[:3].min() > 3 * moved[3:].mean() > 0


def test_the_decoder_ends_in_a_linear_map_as_theorems_3_and_4_require():
    decoded = Autoencoder(24, 5, 3).double().decoder(torch.randn(100, 3).double())
    assert torch.linalg.matrix_rank(decoded) <= 5


def test_fitting_on_nothing_is_refused():
    with pytest.raises(ValueError, match="no embeddings"):
        fit(Autoencoder(24, 8, 2), torch.ones(3, 24), torch.zeros(3, 6, dtype=torch.bool))
