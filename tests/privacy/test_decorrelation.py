import pytest
import torch

from flwr_vfl.privacy.decorrelation import distance_correlation


def normal(seed, *shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_value_and_gradient_match_the_definition():
    x, z = normal(0, 12, 2, 3), normal(1, 12, 4)
    centre = torch.eye(12, dtype=torch.float64) - 1 / 12
    a, b = (centre @ torch.cdist(rows, rows) @ centre for rows in (x.flatten(1), z))
    expected = ((a * b).sum() / (a.norm() * b.norm())).sqrt()
    torch.testing.assert_close(distance_correlation(x, z), expected)
    assert torch.autograd.gradcheck(lambda z: distance_correlation(x, z), z.requires_grad_())


def test_copies_score_one_and_nonlinear_dependence_beats_independence():
    x = normal(0, 500, 1).float()
    assert distance_correlation(x, 1000 - 3 * x) == pytest.approx(1, abs=1e-4)
    assert distance_correlation(x, x.square()) > 0.4
    assert distance_correlation(x, normal(1, 500, 1).float()) < 0.15


@pytest.mark.parametrize("rows", [[0], [0, 0, 0], [0, 1], [0, 1, 1, 2, 0]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradients_stay_bounded_with_duplicates_or_one_row(rows, dtype):
    embeddings = normal(1, 3, 16)[rows].to(dtype).requires_grad_()
    value = distance_correlation(normal(0, 3, 50)[rows].to(dtype), embeddings)
    value.backward()
    assert (value == 0) == (len(set(rows)) == 1)
    assert embeddings.grad.abs().max() < 1
