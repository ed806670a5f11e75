import math

import pytest
import torch
from scipy import integrate, stats

from flwr_vfl.privacy.noise import clip_norm, gaussian_epsilon, keyed_noise

KEY = bytes(range(32))


def table(rows, *shape):
    inputs = torch.randn(rows, *shape, generator=torch.Generator().manual_seed(0))
    return [f"row-{i}" for i in range(rows)], inputs


def test_clipping_shortens_only_long_rows_and_has_finite_gradients():
    rows = torch.tensor([[3.0, 4.0], [0.3, 0.4], [0.0, 0.0]], dtype=torch.float64)
    expected = torch.tensor([[1.2, 1.6], [0.3, 0.4], [0.0, 0.0]], dtype=torch.float64)
    torch.testing.assert_close(clip_norm(rows, 2.0), expected)
    assert torch.autograd.gradcheck(lambda x: clip_norm(x, 2.0), rows.requires_grad_())


def test_noise_is_standard_normal_and_uncorrelated():
    ids, inputs = table(5000, 1)
    noise = keyed_noise(KEY, ids, inputs * 0, "v1", 4)
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    assert (noise.T.cov() - torch.eye(4)).abs().max() < 0.06


def test_noise_does_not_depend_on_batch_order_or_precision():
    ids, inputs = table(200, 3, 32, 32)
    noise = keyed_noise(KEY, ids, inputs, "v1", 8)
    rows = [199, 3, 100, 3]
    again = keyed_noise(KEY, [ids[row] for row in rows], inputs[rows].double(), "v1", 8)
    assert (noise.dtype, again.dtype) == (torch.float32, torch.float64)
    assert torch.equal(again.float(), noise[rows])
    assert keyed_noise(KEY, [], inputs[:0], "v1", 8).shape == (0, 8)


@pytest.mark.parametrize(
    "change",
    [{"key": KEY[:-1] + b"x"}, {"ids": ["b"]}, {"inputs": torch.eye(1, 2)}, {"version": "v2"}],
)
def test_key_id_content_and_version_each_give_independent_noise(change):
    row = {"key": KEY, "ids": ["a"], "inputs": torch.ones(1, 2), "version": "v1", "width": 2000}
    assert abs((keyed_noise(**row) * keyed_noise(**row | change)).mean()) < 0.1


@pytest.mark.parametrize(("sigma", "releases"), [(8.0, 1), (2.0, 3), (0.5, 2)])
def test_epsilon_is_where_the_two_worst_rows_differ_by_delta(sigma, releases):
    epsilon = gaussian_epsilon(1.0, sigma, releases, 1e-5)
    spread = sigma / math.sqrt(releases)
    near, far = stats.norm(1, spread), stats.norm(-1, spread)
    crossing = epsilon * spread**2 / 2
    delta, _ = integrate.quad(
        lambda x: near.pdf(x) - math.exp(epsilon) * far.pdf(x), crossing, crossing + 10 * spread
    )
    assert delta == pytest.approx(1e-5, rel=1e-4)


def test_epsilon_at_the_extremes():
    assert gaussian_epsilon(1.0, 0.0, 1, 1e-5) == math.inf
    assert gaussian_epsilon(1.0, 1.0, 0, 1e-5) == 0
    assert gaussian_epsilon(1.0, 1e9, 1, 1e-5) == 0
    assert gaussian_epsilon(1.0, 1e-6, 1, 1e-5) == pytest.approx(2e12, rel=1e-4)
    with pytest.raises(ValueError, match="delta"):
        gaussian_epsilon(1.0, 1.0, 1, 0.0)
