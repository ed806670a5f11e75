"""A party that breaks the protocol, and asks for sums that spell out the labels."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from flwr_vfl.protocol.lattice import CHUNK, SLOTS, Integers, multiply
from flwr_vfl.protocol.sums import GRADIENT_STEPS, UNIT, SumsShape, scheme_of

# So many deviations of the noise lie between two values that a sum can take.
_SPACING = 6


class Packing:
    """Make each sum a number whose digits are the targets of a few rows, far above the noise.

    The label holder cannot see that these features are longer than the protocol allows. Only the
    modulus limits how many digits fit into a sum.

    Parameters
    ----------
    base : ndarray
        ``[outputs]``, as the label holder sent it.
    deviations : sequence of float
        Of the noise in each set of sums.
    is_binary : bool
        Whether every target is 0 or 1. Otherwise one takes seven bits.

    Attributes
    ----------
    targets : ndarray
        ``[rows read, outputs]``, those of the first summed rows, from 0 to 1.
    """

    def __init__(
        self, shape: SumsShape, base: Tensor, deviations: tuple[float, ...], is_binary: bool
    ) -> None:
        self._shape, self._centre = shape, np.rint(GRADIENT_STEPS * base.numpy()).astype(np.int64)
        self._radix = 2 if is_binary else GRADIENT_STEPS + 1
        room = (shape.modulus / (_SPACING * UNIT * deviation) for deviation in deviations)
        self._most_digits = [max(1, int(math.log(values, self._radix))) for values in room]
        self.targets = np.zeros((0, shape.outputs))

    @property
    def capacity(self) -> int:
        """How many rows' targets fit into one training's sums."""
        return self._shape.most_features * sum(self._most_digits)

    def ask(self, number: int, request: Mapping[str, Tensor]) -> tuple[Tensor, int]:
        """Return the sums of set `number` against the gradient in `request`, and their count."""
        features, modulus = self._features(number), self._shape.modulus
        count = features.shape[1]
        if "integers" in request:
            sums = features.T @ request["integers"].long().numpy() % modulus
            return torch.from_numpy(sums).double().flatten(), count
        content = multiply(
            scheme_of(self._shape.bits),
            request["ciphertexts"].numpy().tobytes(),
            [
                features[start : start + SLOTS].toarray
                for start in range(0, features.shape[0], SLOTS)
            ],
            np.zeros((count, self._shape.outputs), np.int64),
            lambda _: np.zeros(SLOTS, np.int64),
        )
        return torch.frombuffer(bytearray(content), dtype=torch.uint8), count

    def read(self, number: int, noisy: Tensor) -> None:
        """Add to `targets` the digits of the sums that came back for set `number`."""
        modulus, (rows, digits) = self._shape.modulus, self._layout(number)
        spacing, known = modulus // self._radix**digits, self._features(number).sum(0)
        sums = known[:, None] * self._centre - noisy.long().view(len(known), -1).numpy()
        sums = (sums + spacing // 2) % modulus
        numbers = (sums // spacing).clip(max=self._radix**digits - 1)
        read = numbers[:, None] // self._radix ** np.arange(digits)[:, None] % self._radix
        read = read.reshape(-1, self._shape.outputs)[:rows] / (self._radix - 1)
        self.targets = np.vstack([self.targets, read])

    def _layout(self, number: int) -> tuple[int, int]:
        """Return how many rows set `number` reads, and how many of them share a sum."""
        left, most = len(self._shape.summed) - len(self.targets), self._most_digits[number:]
        rows = min(math.ceil(left * most[0] / sum(most)), self._shape.most_features * most[0])
        return rows, max(1, math.ceil(rows / self._shape.most_features))

    def _features(self, number: int) -> sparse.csr_array:
        modulus, (rows, digits) = self._shape.modulus, self._layout(number)
        # A digit is so many steps of the gradient, and the prime modulus lets that be divided out.
        unit = (
            modulus // self._radix**digits * pow(GRADIENT_STEPS // (self._radix - 1), -1, modulus)
        )
        places = [(unit * self._radix**d + modulus // 2) % modulus for d in range(digits)]
        sums, digit = np.divmod(np.arange(rows), digits)
        values: Integers = np.array(places)[digit] - modulus // 2
        size = len(self._shape.summed), CHUNK * max(1, math.ceil(rows / digits / CHUNK))
        return sparse.csr_array((values, (len(self.targets) + np.arange(rows), sums)), size)
