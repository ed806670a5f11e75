import math

import pytest
import torch
from flwr.app import Array
from hypothesis import given, settings
from hypothesis import strategies as st

from flwr_vfl.protocol.encoding import decode, encode

# The worst error as a share of the row's largest value: half a step, on a scale rounded up.
ERRORS = {"int8": 1.01 / 254, "float16": 1.01 / 2048}


def normal(rows, width):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_lossless_keeps_every_bit(dtype):
    tensor = normal(5, 3).to(dtype) / 3
    tensor[0] = torch.tensor([math.nan, math.inf, 1e-42])
    torch.testing.assert_close(
        decode(encode(tensor, "lossless")), tensor, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("encoding", ERRORS)
def test_tiny_rows_are_as_exact_as_huge_ones_beside_them(encoding):
    tensor = normal(61, 16) * torch.logspace(-30, 30, 61)[:, None]
    error = (decode(encode(tensor, encoding)) - tensor).abs().amax(1) / tensor.abs().amax(1)
    assert 0 < error.min() <= error.max() <= ERRORS[encoding]


@pytest.mark.parametrize("encoding", ERRORS)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(encoding, bad):
    tensor = normal(3, 4)
    tensor[2] = 0
    clean = decode(encode(tensor, encoding))
    tensor[1, 2] = bad
    found = decode(encode(tensor, encoding))
    assert not found[1].isfinite().any()
    assert torch.equal(found[0], clean[0])
    assert found[2].tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize(("encoding", "size"), [("lossless", 64), ("float16", 34), ("int8", 18)])
def test_bytes_per_row_of_the_default_width(encoding, size):
    assert len(encode(normal(10, 16), encoding).data) == 10 * size


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor([2**31 - 1, -1], dtype=torch.int32),
        torch.tensor([[255, 1]], dtype=torch.uint8),
        torch.tensor([True, False]),
        torch.zeros(0, 16),
    ],
)
def test_only_matrices_of_floats_are_rounded(tensor):
    torch.testing.assert_close(decode(encode(tensor, "int8")), tensor, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(2**40, 2**20), (-1, -4), (4, 0), (), (1,) * 5, (1, 3)])
def test_a_shape_that_its_bytes_do_not_fill_is_refused(shape):
    with pytest.raises(ValueError, match="array"):
        decode(Array(dtype="uint8", shape=shape, stype="flwr_vfl.raw", data=bytes(4)))


@pytest.mark.parametrize(
    ("stype", "dtype"), [("numpy.ndarray", "float32"), ("flwr_vfl.raw", "object")]
)
def test_no_other_serialisation_is_read(stype, dtype):
    with pytest.raises(ValueError, match="unknown array type"):
        decode(Array(dtype=dtype, shape=(1,), stype=stype, data=bytes(4)))


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    st.sampled_from(["flwr_vfl.raw", "flwr_vfl.scaled"]),
    st.sampled_from(["float32", "int8", "float16", "uint8", "bool"]),
    st.lists(st.sampled_from([0, 1, 2, 2**31, 2**62, 2**70]), min_size=1, max_size=3),
    st.sampled_from([0, 1, 2, 3, 4, 8]),
)
@pytest.mark.slow
def test_no_array_grows_beyond_its_bytes(stype, dtype, shape, size):
    try:
        tensor = decode(Array(dtype=dtype, shape=tuple(shape), stype=stype, data=b"\x7f" * size))
    except ValueError:
        return
    assert tensor.numel() <= size
