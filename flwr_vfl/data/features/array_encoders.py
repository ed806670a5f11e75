"""Fitted encoders of a whole array: rows of numbers, or images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.data.cells import Rows
from flwr_vfl.data.features.ranges import Range
from flwr_vfl.data.features.scaling import Scaler
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.repeats import find_repeats
from flwr_vfl.kinds.arrays import line_scales

# Arrays are converted to float64 this many values at a time.
_BLOCK = 2_000_000
# Sparse images, such as the corner of a digit, have bright pixels many deviations from the mean.
_PIXEL_BOUND = 20.0


def _slices(count: int, size_of_each: int) -> Iterator[slice]:
    step = max(1, _BLOCK // max(size_of_each, 1))
    return (slice(start, start + step) for start in range(0, count, step))


@dataclass(frozen=True)
class MatrixEncoder:
    """Every column scaled, then a flag for each column in `gaps`, which had missing values.

    The declared codes, `blanks`, are missing. `placeholders` pairs them with the columns that held
    them, and each pair has a flag too. Far values that are `repeated` are identities.
    """

    scaler: Scaler
    gaps: tuple[int, ...]
    placeholders: tuple[tuple[int, float], ...] = ()
    blanks: tuple[float, ...] = ()
    repeated: dict[int, tuple[float, ...]] = field(default_factory=dict)

    @classmethod
    def fit(cls, array: NDArray[Any], rows: Rows, declared: Sequence[float] = ()) -> Self:
        """Fit to `rows` of `array`, of shape [N, D], in which the `declared` codes are missing."""
        scalers, gaps, placeholders, repeated = [], [], [], {}
        for columns in _slices(array.shape[1], len(rows)):
            values = np.asfortranarray(array[rows, columns], np.float64)
            gaps += (columns.start + np.flatnonzero(np.isnan(values).any(axis=0))).tolist()
            for position, column in enumerate(values.T, columns.start):
                placeholders += [(position, code) for code in declared if (column == code).any()]
                column[np.isin(column, declared)] = np.nan
                found = find_repeats(column)
                # In an array, zero beside large values is a dark pixel or an absent word.
                if len(far := found.values[found.far & (found.values != 0)]):
                    column[np.isin(column, far)] = np.nan
                    repeated[position] = tuple(far.tolist())
            scalers.append(Scaler.fit(values))
        scaler = Scaler.join(scalers)
        return cls(scaler, tuple(gaps), tuple(placeholders), tuple(declared), repeated)

    def scaled_repeats(self) -> dict[int, tuple[float, ...]]:
        """Return `repeated` as the features that its values become."""
        scaled = {i: self.scaler.exact(np.array(own), i) for i, own in self.repeated.items()}
        return {i: tuple(np.unique(own).tolist()) for i, own in scaled.items()}

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of a row of the source."""
        return (len(self.scaler.centre),)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a row of features."""
        return (len(self.scaler.centre) + len(self.gaps) + len(self.placeholders),)

    @property
    def feature_names(self) -> list[str]:
        """The source column of each feature."""
        flagged = (*self.gaps, *(column for column, _ in self.placeholders))
        return [f"x[{column}]" for column in (*range(self.input_shape[0]), *flagged)]

    def accepts(self, array: NDArray[Any]) -> bool:
        """Tell whether `array` has the training array's columns."""
        return array.shape[1:] == self.input_shape

    def encode(self, array: NDArray[Any]) -> NDArray[np.float32]:
        """Return the features of every row."""
        out = np.empty((len(array), *self.shape), np.float32)
        width = array.shape[1]
        for rows in _slices(len(array), width):
            values = array[rows].astype(np.float64)
            missing = np.isnan(values) | np.isin(values, self.blanks)
            gaps = missing.copy()
            for flag, (column, code) in enumerate(self.placeholders, width + len(self.gaps)):
                out[rows, flag] = is_code = values[:, column] == code
                missing[is_code, column], gaps[is_code, column] = True, False
            values[missing] = np.nan
            out[rows, :width] = self.scaler.transform(values)
            out[rows, width : width + len(self.gaps)] = gaps[:, list(self.gaps)]
        return out

    def check(self, table: Table, array: NDArray[Any]) -> None:
        """Report each column's far values."""
        for i, column in enumerate(array.T):
            codes = [*self.blanks, *self.repeated.get(i, ()), *(c for _, c in self.placeholders)]
            values = np.where(np.isin(column, codes), np.nan, column.astype(np.float64))
            Range(self.scaler.low[i], self.scaler.high[i]).check(table, f"x[{i}]", values)


@dataclass(frozen=True)
class ImageEncoder:
    """Images as [C, H, W], standardised by channel. The source ranges from `black` to `white`.

    A sequence whose features differ in scale is standardised along the `axis` of those instead.
    """

    shape: tuple[int, ...]
    input_shape: tuple[int, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    black: float
    white: float
    axis: int = 0

    @classmethod
    def fit(cls, array: NDArray[Any], rows: Rows) -> Self:
        """Fit to a sample of `rows` of `array`: [N, H, W], [N, H, W, C] or [N, C, H, W]."""
        images = _channels_first(array[rows[:: 1 + len(rows) * array[0].size // (2 * _BLOCK)]])
        pixels = images.swapaxes(0, 1).reshape(images.shape[1], -1).astype(np.float64)
        known = np.abs(pixels) < 1e100
        pixels[~known], count = 0, np.maximum(known.sum(axis=1), 1)
        low, high, mean = pixels.min(initial=0), pixels.max(initial=1), pixels.sum(axis=1) / count
        deviation = np.sqrt(((pixels - mean[:, None]) ** 2).sum(axis=1, where=known) / count)
        deviation[deviation <= 1e-12 * np.abs(mean)] = 1.0
        white = 255.0 if array.dtype == np.uint8 and high > 127 else high
        statistics = tuple(mean.tolist()), tuple(deviation.tolist())
        means, deviations, axis = (array.ndim == 3 and line_scales(images[:, 0])) or (
            *statistics,
            0,
        )
        return cls(
            images.shape[1:], array.shape[1:], means, deviations, float(low), float(white), axis
        )

    @property
    def feature_names(self) -> list[str]:
        """The position of each feature, as ``x[channel,row,column]``."""
        return [f"x[{','.join(map(str, index))}]" for index in np.ndindex(self.shape)]

    def accepts(self, array: NDArray[Any]) -> bool:
        """Tell whether `array` holds images of the training size, in any layout."""
        return array.ndim > 2 and _channels_first(array).shape[1:] == self.shape

    def encode(self, array: NDArray[Any]) -> NDArray[np.float32]:
        """Return the standardised images. A missing pixel is its channel's mean."""
        images, (mean, deviation) = _channels_first(array), self._scales

        def scaled(pixels: NDArray[Any]) -> NDArray[Any]:
            with np.errstate(over="ignore"):
                values: NDArray[Any] = np.nan_to_num((pixels - mean) / deviation)
            return values.clip(-_PIXEL_BOUND, _PIXEL_BOUND)

        out = np.empty(images.shape, np.float32)
        are_bytes = array.dtype == np.uint8 and not self.axis
        for rows in _slices(len(array), int(np.prod(self.shape))):
            if are_bytes:
                # Looking a byte up is several times quicker than computing in float64.
                for channel, values in enumerate(scaled(np.arange(256)).astype(np.float32)):
                    out[rows, channel] = values.take(images[rows, channel])
            else:
                out[rows] = scaled(images[rows])
        return out

    def restore(self, features: NDArray[Any]) -> NDArray[np.float32]:
        """Undo `encode` for features of shape [..., C, H, W], onto the range 0 to 1."""
        mean, deviation = self._scales
        pixels = (features * deviation + mean - self.black) / (self.white - self.black)
        return np.asarray(pixels.clip(0, 1), np.float32)

    def check(self, table: Table, array: NDArray[Any]) -> None:
        """Report the images whose brightest pixel is on another scale, such as 1 for 255."""
        brightest = np.fmax.reduce(array, axis=tuple(range(1, array.ndim))).astype(np.float64)
        Range(self.black, self.white, 0 if self.axis else self.white / 100).check(
            table, "The image", brightest
        )

    @property
    def _scales(self) -> NDArray[np.float64]:
        return np.reshape([self.mean, self.deviation], (2, *np.roll([-1, 1, 1], self.axis)))


def _channels_first(array: NDArray[Any]) -> NDArray[Any]:
    """Return a view as [N, C, H, W]. The last axis is the channels if it has at most four."""
    if array.ndim == 3:
        return array[:, None]
    first, last = array.shape[1], array.shape[3]
    usual = (1, 3)
    channels_last = first not in usual and (last in usual or last <= 4 < first)
    return array.transpose(0, 3, 1, 2) if channels_last else array
