"""Secret, fixed maps ``x -> xU`` with ``U Uᵀ = I``, which keep every norm and inner product."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from flwr_vfl.errors import InputError
from flwr_vfl.privacy.keystream import keyed_normal, keyed_uniform
from flwr_vfl.randomness import derive_key

# A dense matrix needs quadratic memory and cubic time to draw, so it stops at 1024 x 1024.
_MOST_DENSE_ENTRIES = 2**20
_ROUNDS = 3


class Rotation(nn.Module, ABC):
    """A rotation of the last dimension, ``[..., features] -> [..., outputs]``.

    The secret is held in persistent buffers, so a stored model does not depend on another
    machine drawing the same bits. Treat its state dict like the key.
    """

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.features = features
        self.outputs = outputs

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """Return ``xU``."""

    @abstractmethod
    def inverse(self, y: Tensor) -> Tensor:
        """Return ``yUᵀ``, ``[..., outputs] -> [..., features]``, which undoes `forward`."""

    def extra_repr(self) -> str:
        return f"features={self.features}, outputs={self.outputs}"


class HaarRotation(Rotation):
    """A dense matrix, uniformly distributed among those with orthonormal rows."""

    matrix: Tensor

    def __init__(self, features: int, outputs: int, key: bytes, dtype: torch.dtype) -> None:
        super().__init__(features, outputs)
        gaussian = keyed_normal(key, [b"matrix"], outputs * features).view(outputs, features)
        basis, triangle = torch.linalg.qr(gaussian)
        # QR picks signs by its own convention, which would bias the draw (Mezzadri, 2007).
        basis = basis * triangle.diagonal().sign()
        self.register_buffer("matrix", basis.T.contiguous().to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.matrix.to(x)

    def inverse(self, y: Tensor) -> Tensor:
        return y @ self.matrix.to(y).T


class StructuredRotation(Rotation):
    """Rounds of random signs, a cosine transform and a permutation, in linear memory.

    It mixes every column into every output, but it is not Haar-distributed.
    """

    signs: Tensor
    permutations: Tensor

    def __init__(self, features: int, outputs: int, key: bytes) -> None:
        super().__init__(features, outputs)
        coins, ranks = keyed_uniform(key, [b"signs", b"permutations"], _ROUNDS * outputs)
        self.register_buffer("signs", torch.where(coins < 0.5, -1, 1).view(_ROUNDS, -1).char())
        self.register_buffer("permutations", ranks.view(_ROUNDS, -1).argsort(stable=True))

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.pad(x, (0, self.outputs - self.features))
        for signs, order in zip(self.signs.to(x), self.permutations.to(x.device), strict=True):
            x = _dct(x * signs)[..., order]
        return x

    def inverse(self, y: Tensor) -> Tensor:
        undo = self.permutations.to(y.device).argsort()
        for signs, order in zip(self.signs.to(y).flip(0), undo.flip(0), strict=True):
            y = _inverse_dct(y[..., order]) * signs
        return y[..., : self.features]


def draw_rotation(
    features: int, key: bytes, *, outputs: int | None = None, dtype: torch.dtype = torch.float32
) -> Rotation:
    """Draw the rotation that belongs to `key`: Haar when narrow, structured when wide.

    Parameters
    ----------
    features : int
        Width of the input.
    key : bytes
        The party's secret, 32 bytes.
    outputs : int, optional
        Width of the result, by default `features`. More gives a semi-orthogonal map.
    dtype : torch.dtype
        Precision of a dense matrix. Casting it up later does not restore the lost digits.

    Raises
    ------
    InputError
        If `outputs` is less than `features`.
    """
    outputs = features if outputs is None else outputs
    if features < 1:
        raise InputError(f"A rotation needs at least one column, not {features}.")
    if outputs < features:
        raise InputError(
            f"A rotation cannot narrow {features} columns to {outputs}: it would discard part of "
            "every row, so the model would no longer train as it does without the rotation. "
            f"Ask for at least {features} outputs, or narrow the embedding instead."
        )
    key = derive_key(key, "rotation", features, outputs)
    if features * outputs <= _MOST_DENSE_ENTRIES:
        return HaarRotation(features, outputs, key, dtype)
    return StructuredRotation(features, outputs, key)


def _dct(x: Tensor) -> Tensor:
    """Return the orthonormal DCT-II of the last dimension, by one FFT (Makhoul, 1980)."""
    if not x.numel():  # The FFT libraries refuse an empty batch.
        return x
    order, phases = _dct_plan(x)
    spectrum: Tensor = torch.fft.fft(x[..., order])
    return (spectrum * phases).real


def _inverse_dct(y: Tensor) -> Tensor:
    """Return the transpose of `_dct`: its steps in reverse, as the Fourier matrix is symmetric."""
    if not y.numel():
        return y
    order, phases = _dct_plan(y)
    spectrum: Tensor = torch.fft.fft(y * phases)
    return spectrum.real[..., order.argsort()]


def _dct_plan(like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the order in which the FFT reads the columns, and the factors for its result."""
    width = like.shape[-1]
    index = torch.arange(width, device=like.device)
    scale = like.new_full((width,), math.sqrt(2 / width))
    scale[0] = math.sqrt(1 / width)
    phases = torch.polar(scale, index.to(like.dtype) * (-math.pi / (2 * width)))
    return torch.cat([index[::2], index[1::2].flip(0)]), phases
