import pytest
import torch
from torch.nn.functional import normalize

from flwr_vfl.defenses.numerical.pursuit import outlier_pursuit, shrink_rows


def planted(corrupted, scale, dtype=torch.float64):
    """Return 400 unit rows of a plane, the first few replaced by a cluster, and its basis."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(4, 400, 24, dtype=dtype, generator=generator)
    basis = torch.linalg.qr(noise[0, :2].T).Q
    rows = normalize(noise[1, :, :2]) @ basis.T
    rows[:corrupted] = scale * normalize(noise[2, 0] + 0.1 * noise[3, :corrupted])
    return rows, basis


def share_outside(rows, basis):
    return (rows - rows @ basis @ basis.T).norm() / rows.norm()


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-9)])
def test_theorem_1_a_planted_subspace_is_recovered_under_corrupted_samples(scale, dtype, tolerance):
    rows, basis = planted(12, scale, dtype)
    incoherence = torch.linalg.svd(rows[12:], full_matrices=False).U[:, :2].square().sum(1).max()
    assert 9 / 121 / (incoherence * 388) >= 12 / 388
    low_rank, outliers = outlier_pursuit(rows, 12 / 400)
    assert share_outside(rows, basis) > 0.1
    assert share_outside(low_rank, basis) < tolerance
    assert outliers.any(dim=1).tolist() == [True] * 12 + [False] * 388
    assert (low_rank + outliers - rows).abs().max() < tolerance * scale


def test_beyond_theorem_1_many_corrupted_samples_enter_the_subspace():
    rows, basis = planted(240, 5)
    low_rank, _ = outlier_pursuit(rows, 0.1)
    assert share_outside(low_rank, basis) > 0.5


def test_rows_shrink_by_the_amount_and_stop_at_zero():
    rows = torch.tensor([[6.0, 8.0], [3.0, 0.0], [0.0, 0.0]])
    assert shrink_rows(rows, 5.0).tolist() == [[3.0, 4.0], [0.0, 0.0], [0.0, 0.0]]
