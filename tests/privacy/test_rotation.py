import pytest
import torch
from safetensors.torch import load, save
from scipy.fft import dct

from flwr_vfl.errors import InputError
from flwr_vfl.privacy.rotation import HaarRotation, StructuredRotation, draw_rotation

KEY = bytes(range(32))
SHAPES = [(1, 1), (7, 7), (7, 20), (1500, 1500), (1501, 1501), (1100, 1301)]


def normal(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("features", "outputs"), SHAPES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_inner_products_are_kept_and_the_inverse_undoes(features, outputs, dtype, tolerance):
    rotation = draw_rotation(features, KEY, outputs=outputs, dtype=dtype)
    x = normal(2, 5, features, dtype=dtype)
    y = rotation(x)
    assert (y.shape, y.dtype) == ((2, 5, outputs), dtype)
    assert (y @ y.mT - x @ x.mT).abs().max() / features < tolerance
    assert (rotation.inverse(y) - x).abs().max() < tolerance
    assert rotation.inverse(rotation(x[:0])).shape == (0, 5, features)


def test_twenty_thousand_columns_are_mixed_with_little_state():
    rotation = draw_rotation(20_000, KEY)
    x = torch.cat([torch.eye(4, 20_000), normal(4, 20_000).float() / 20_000**0.5])
    y = rotation(x)
    assert (y @ y.T - x @ x.T).abs().max() <= 1e-5
    assert y.abs().max() < 0.05
    assert len(save(rotation.state_dict())) < 1e6


def test_structured_rounds_match_scipy():
    rotation = StructuredRotation(9, 9, KEY)
    expected = x = normal(3, 9)
    for signs, order in zip(rotation.signs, rotation.permutations, strict=True):
        expected = torch.from_numpy(dct((expected * signs).numpy(), norm="ortho"))[:, order]
    torch.testing.assert_close(rotation(x), expected)


def test_structured_rotation_is_differentiable():
    assert torch.autograd.gradcheck(StructuredRotation(5, 8, KEY), normal(2, 5).requires_grad_())


def test_haar_draws_have_no_preferred_direction():
    draws = [draw_rotation(3, i.to_bytes(32)) for i in range(600)]
    assert isinstance(draws[0], HaarRotation)
    matrices = torch.stack([rotation(torch.eye(3)) for rotation in draws])
    assert matrices.mean(dim=0).abs().max() < 0.1
    assert (matrices.square().mean(dim=0) - 1 / 3).abs().max() < 0.05


@pytest.mark.parametrize("features", [8, 1500])
def test_both_ends_of_the_key_matter_and_stored_state_replaces_it(features):
    x = normal(3, features).float()
    rotation = draw_rotation(features, KEY)
    assert torch.equal(draw_rotation(features, KEY)(x), rotation(x))
    for key in (b"x" + KEY[1:], KEY[:-1] + b"x"):
        other = draw_rotation(features, key)
        assert (other(x) - rotation(x)).abs().max() > 0.5
        other.load_state_dict(load(save(rotation.state_dict())))
        assert torch.equal(other(x), rotation(x))


def test_narrowing_is_refused_with_the_reason():
    with pytest.raises(InputError, match=r"discard part of every row.*at least 8"):
        draw_rotation(8, KEY, outputs=4)
