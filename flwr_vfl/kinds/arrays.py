"""Arrays that are neither plain columns nor images: raw input, and sequences of features."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.data.table import Table
from flwr_vfl.errors import InputError

_LARGEST_IN_FLOAT32 = 2**24
# By how much the lines' scales must differ. An image's border is sparse, and may be faint.
_DENSE_RATIO, _SPARSE_RATIO = 4, 20
_NARROWEST_IMAGE = 8


@dataclass(frozen=True)
class RawEncoder:
    """An array as it is, which holds `integers` if the training array did."""

    input_shape: tuple[int, ...]
    integers: bool

    @classmethod
    def fit(cls, array: NDArray[Any]) -> Self:
        """Note the shape and the type of `array`."""
        return cls(array.shape[1:], array.dtype.kind in "iu")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a row of features."""
        return self.input_shape

    @property
    def feature_names(self) -> list[str]:
        """The position of each feature in the flattened row."""
        return [f"x[{position}]" for position in range(math.prod(self.shape))]

    def accepts(self, array: NDArray[Any]) -> bool:
        """Tell whether the rows of `array` have the training array's shape."""
        return array.shape[1:] == self.input_shape

    def encode(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return a copy as floats that hold the values exactly."""
        if (
            self.integers
            and not ((np.abs(array.astype(float)) <= _LARGEST_IN_FLOAT32) & (array % 1 == 0)).all()
        ):
            raise InputError(
                f"A raw array of integers takes whole numbers up to {_LARGEST_IN_FLOAT32:,}. "
                "Number its tokens from 0."
            )
        return array.astype(np.float64 if array.dtype == np.float64 else np.float32)

    def check(self, table: Table, array: NDArray[Any]) -> None:
        """Accept any values: only the party's module knows what they mean."""


def line_scales(sample: NDArray[Any]) -> tuple[tuple[float, ...], tuple[float, ...], int] | None:
    """Return means and deviations along an axis of ``[N, A, B]``, and that axis, if they differ.

    They do where the rows are sequences, and the axis counts features in different units. Under
    one common scale, as for an image, all but the largest of those would vanish.
    """
    if sample.dtype == np.uint8 and min(sample.shape[1:]) >= _NARROWEST_IMAGE:
        return None
    found, largest = None, 1.0
    for axis in (2, 1):
        lines = np.moveaxis(sample, axis, 0).reshape(sample.shape[axis], -1).astype(np.float64)
        lines[~(np.abs(lines) < 1e100)] = np.nan
        lines[np.isnan(lines).all(1)] = 0
        mean, deviation = np.nanmean(lines, 1), np.nanstd(lines, 1)
        is_sparse = (lines == np.nanmedian(lines, 1, keepdims=True)).mean(1) > 0.5
        span = np.nanmax(lines, 1) - np.nanmin(lines, 1)
        # A rare flag, or a border's one bright pixel, is not scaled up to unit variance.
        deviation = np.where(is_sparse, span / 3, deviation)
        varies = span > 0
        allowed = deviation * np.where(is_sparse, _SPARSE_RATIO, _DENSE_RATIO)
        excess = np.nanstd(lines) / allowed[varies].min(initial=np.inf)
        if excess > largest:
            deviation[~varies] = deviation.max()
            found, largest = (tuple(mean.tolist()), tuple(deviation.tolist()), axis), excess
    return found
