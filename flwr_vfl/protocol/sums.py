"""A party's features summed against the label holder's gradient, in exact integers.

The party adds a uniform mask to each sum, the label holder adds noise, and the party takes the mask
off. A simulation may leave out the encryption, which changes no number.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray

from flwr_vfl.privacy.keystream import keyed_integers
from flwr_vfl.privacy.rotation import HaarRotation
from flwr_vfl.protocol.lattice import CHUNK, SLOTS, Integers, Scheme, multiply
from flwr_vfl.randomness import derive_key

# A gradient spans at most GRADIENT_STEPS integers, and a row of features is at most ROW_NORM long.
GRADIENT_STEPS, ROW_NORM = 127, 512
UNIT = GRADIENT_STEPS * ROW_NORM
_MOST_FEATURES, _MOST_SUMS = 2048, 12_800
_MOST_BLOCKS, _MOST_CIPHERTEXTS = 24, 600
# The modulus leaves room for noise of a thousand units, however few the rows.
_LEAST_ROWS = 4096

Features = Callable[[slice], NDArray[np.floating]]

scheme_of = cache(Scheme)


@dataclass(frozen=True)
class SumsShape:
    """The limits of one party's sums, which follow from its training `rows` and the `outputs`."""

    rows: int
    outputs: int

    @property
    def summed(self) -> NDArray[np.intp]:
        """The rows that are summed: all, or past a limit an evenly spread sample."""
        count = min(self.rows, SLOTS * min(_MOST_BLOCKS, _MOST_CIPHERTEXTS // self.outputs))
        return np.arange(count) * self.rows // count

    @property
    def most_features(self) -> int:
        """How many features one set of sums may have."""
        return max(CHUNK, min(_MOST_FEATURES, _MOST_SUMS // self.outputs) // CHUNK * CHUNK)

    @property
    def bits(self) -> int:
        """The size of the modulus, and so the most that one sum can tell."""
        return math.ceil(math.log2(max(len(self.summed), _LEAST_ROWS) * UNIT / 2)) + 1

    @property
    def modulus(self) -> int:
        """The prime that all sums are taken modulo."""
        return int(scheme_of(self.bits).modulus)


class MaskedSums:
    """The party's half of one set of sums, of `width` features whose rows have a norm up to 1.

    The features are rotated by a secret orthogonal matrix, which keeps each row's norm, spreads it
    over all sums, and so evens out the rounding.

    Parameters
    ----------
    key : bytes
        The party's secret for this set.
    model : str
        The model's id. Each training has masks of its own.
    """

    def __init__(self, shape: SumsShape, width: int, key: bytes, model: str) -> None:
        self._shape, self._key = shape, derive_key(key, "masks", model)
        self.count = math.ceil(width / CHUNK) * CHUNK
        rotation = HaarRotation(width, self.count, derive_key(key, "rotation"), torch.float32)
        self._rotation = rotation.matrix.numpy()

    def encrypted(self, features: Features, ciphertexts: bytes, digest: bytes) -> bytes:
        """Return the masked sums under the label holder's key."""
        scheme = scheme_of(self._shape.bits)

        def shares(index: int) -> Integers:
            message = digest + b"shares %d" % index
            return keyed_integers(self._key, message, SLOTS, scheme.modulus)

        blocks = [partial(self._integers, features, rows) for rows in self._blocks()]
        return multiply(scheme, ciphertexts, blocks, self._masks(digest), shares)

    def plain(self, features: Features, gradient: Integers, digest: bytes) -> Integers:
        """Return the masked sums ``[count, outputs]`` of a `gradient` that is not encrypted."""
        # A block's sums stay below 2 ** 53, so floats give them exactly.
        parts = (self._integers(features, s).T @ gradient[s].astype(float) for s in self._blocks())
        sums = sum((part.astype(np.int64) for part in parts), self._masks(digest))
        return np.asarray(sums % self._shape.modulus)

    def unmask(self, noisy: Integers, digest: bytes) -> NDArray[np.float64]:
        """Return the noisy sums ``[width, outputs]`` of the features as they were given."""
        modulus = self._shape.modulus
        sums = (noisy - self._masks(digest) + modulus // 2) % modulus - modulus // 2
        return np.asarray(self._rotation @ sums / (GRADIENT_STEPS * _SCALE))

    def _blocks(self) -> list[slice]:
        return [slice(start, start + SLOTS) for start in range(0, len(self._shape.summed), SLOTS)]

    def _integers(self, features: Features, rows: slice) -> NDArray[np.int16]:
        return round_rows(features(rows) @ self._rotation)

    def _masks(self, digest: bytes) -> Integers:
        size = self.count * self._shape.outputs
        masks = keyed_integers(self._key, digest + b"masks", size, self._shape.modulus)
        return masks.reshape(self.count, -1)


# Rounding to the nearest integer rarely adds more to a row's norm than this leaves.
_SCALE = ROW_NORM - 2


def round_rows(features: NDArray[np.floating]) -> NDArray[np.int16]:
    """Return `features` as integers, in which no row is longer than `ROW_NORM` whatever it was."""
    rounded = np.rint(_SCALE * features)
    for row in np.flatnonzero(~(np.einsum("ij,ij->i", rounded, rounded) <= ROW_NORM**2)):
        values = np.nan_to_num(features[row].astype(float), posinf=0, neginf=0)
        rounded[row] = np.trunc(_SCALE * values / max(1, np.linalg.norm(values)))
    return np.asarray(rounded, np.int16)


def digest_of(*arrays: NDArray[np.generic]) -> bytes:
    """Return a digest of all that a set's sums depend on, to key its masks with.

    The difference of two sets under one mask would not be masked.
    """
    parts = (hashlib.sha256(np.ascontiguousarray(array).data).digest() for array in arrays)
    return hashlib.sha256(b"".join(parts)).digest()
