"""Tensors on the wire: raw little-endian bytes, or rows of 8 or 16 bits with a scale each."""

import math
from typing import Literal

import numpy as np
import torch
from flwr.app import Array
from torch import Tensor

Encoding = Literal["int8", "float16", "lossless"]
Precision = Literal["float32", "float64"]

_RAW, _SCALED = "flwr_vfl.raw", "flwr_vfl.scaled"
_DTYPES = {
    _RAW: {"float32": "<f4", "float64": "<f8", "int32": "<i4", "uint8": "u1", "bool": "u1"},
    _SCALED: {"int8": "i1", "float16": "<f2"},
}
_SCALE_BYTES = 2


def encode(tensor: Tensor, encoding: Encoding) -> Array:
    """Return `tensor` as a Flower array. Only matrices of floats are ever rounded.

    Each row has its own scale, so small gradients survive beside large ones, and a row that is
    huge or not finite spoils no other.
    """
    tensor = tensor.detach().cpu()
    shape = tuple(tensor.shape)
    if encoding == "lossless" or tensor.ndim != 2 or not tensor.is_floating_point() or 0 in shape:
        values = tensor.numpy()
        return Array(dtype=values.dtype.name, shape=shape, stype=_RAW, data=values.tobytes())
    rows, largest = tensor.float().numpy(), tensor.float().abs().amax(1).numpy()
    # A scale is the upper half of a float32 (a bfloat16), rounded up so that no value overflows.
    halves = (largest.view(np.uint32).clip(max=0x7F800000) + 0xFFFF) >> 16
    with np.errstate(invalid="ignore", divide="ignore"):
        units = rows / _scales(halves)
    units[~np.isfinite(units)] = 0
    codes = (np.rint(units * 127) if encoding == "int8" else units).astype(encoding)
    data = halves.astype("<u2").tobytes() + codes.tobytes()
    return Array(dtype=encoding, shape=shape, stype=_SCALED, data=data)


def decode(array: Array) -> Tensor:
    """Return the tensor in `array`, checking its declared size before allocating anything.

    Raises
    ------
    ValueError
        If the type is unknown, or the shape does not account for exactly the bytes that came.
    """
    layout = _DTYPES.get(array.stype, {}).get(array.dtype)
    shape, scaled = array.shape, array.stype == _SCALED
    if layout is None or len(shape) not in ((2,) if scaled else (1, 2, 3, 4)):
        raise ValueError("unknown array type")
    if not all(type(size) is int and size >= 0 for size in shape) or 0 in shape[1:]:
        raise ValueError("impossible array shape")
    offset = _SCALE_BYTES * shape[0] if scaled else 0
    if offset + math.prod(shape) * np.dtype(layout).itemsize != len(array.data):
        raise ValueError("an array's shape does not match its bytes")
    values = np.frombuffer(array.data, layout, offset=offset).reshape(shape)
    if not scaled:
        return torch.from_numpy(values.astype(array.dtype))
    scales = _scales(np.frombuffer(array.data, "<u2", count=shape[0]).astype(np.uint32))
    with np.errstate(invalid="ignore", over="ignore"):
        return torch.from_numpy(values * (scales / 127 if array.dtype == "int8" else scales))


def pack_rows(embeddings: Tensor, extra: Tensor | None = None) -> tuple[Precision, Tensor]:
    """Return each row as bytes: its embedding unrounded, then its `extra` bytes ``[rows, n]``."""
    precision: Precision = "float64" if embeddings.dtype == torch.float64 else "float32"
    values = embeddings.detach().to("cpu", getattr(torch, precision)).numpy()
    rows = torch.from_numpy(np.ascontiguousarray(values, _DTYPES[_RAW][precision]).view(np.uint8))
    return precision, rows if extra is None else torch.cat([rows, extra], 1)


def unpack_rows(
    rows: np.ndarray, width: int, precision: Precision
) -> tuple[np.ndarray, np.ndarray]:
    """Return the embeddings and extra bytes that `pack_rows` joined, or raise `ValueError`."""
    layout = np.dtype(_DTYPES[_RAW][precision])
    if rows.shape[1] < (size := width * layout.itemsize):
        raise ValueError("a row is shorter than its embedding")
    return np.ascontiguousarray(rows[:, :size]).view(layout), rows[:, size:]


def _scales(halves: np.ndarray) -> np.ndarray:
    scales: np.ndarray = (halves << 16).view(np.float32)
    return scales[:, None]
