"""Fitted encoders of a whole array: rows of numbers, or images."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.data.cells import Rows
from flwr_vfl.data.features.scaling import Scaler
from flwr_vfl.data.values.placeholders import find_placeholders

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

    Attributes
    ----------
    placeholders : tuple
        Pairs of a column and a code that counts as missing there. Each has a flag too.
    blanks : tuple of float
        The declared codes. In any other column they are missing values like any other.
    """

    scaler: Scaler
    gaps: tuple[int, ...]
    placeholders: tuple[tuple[int, float], ...] = ()
    blanks: tuple[float, ...] = ()

    @classmethod
    def fit(cls, array: NDArray[Any], rows: Rows, declared: Sequence[float] = ()) -> Self:
        """Fit to `rows` of `array`, of shape [N, D], in which the `declared` codes are missing."""
        scalers, gaps, placeholders = [], [], []
        for columns in _slices(array.shape[1], len(rows)):
            values = np.asfortranarray(array[rows, columns], np.float64)
            gaps.append(np.isnan(values).any(axis=0))
            for position, column in enumerate(values.T, columns.start):
                codes = {code for code in declared if (column == code).any()}
                column[np.isin(column, list(codes))] = np.nan
                # In an array, zero beside large values is a dark pixel or an absent word.
                codes |= set(find_placeholders(column)) - {0}
                column[np.isin(column, list(codes))] = np.nan
                placeholders += [(position, code) for code in sorted(codes)]
            scalers.append(Scaler.fit(values))
        with_gaps = np.flatnonzero(np.concatenate(gaps)).tolist()
        return cls(Scaler.join(scalers), tuple(with_gaps), tuple(placeholders), tuple(declared))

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

    def state(self) -> dict[str, Any]:
        """Return the encoder as JSON values."""
        return {
            "scaler": self.scaler.state(),
            "gaps": list(self.gaps),
            "placeholders": [list(pair) for pair in self.placeholders],
            "blanks": list(self.blanks),
        }


@dataclass(frozen=True)
class ImageEncoder:
    """Images as [C, H, W], with one mean and deviation per channel.

    Attributes
    ----------
    black, white : float
        The ends of the source's range, such as 0 and 255.
    """

    shape: tuple[int, ...]
    input_shape: tuple[int, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    black: float
    white: float

    @classmethod
    def fit(cls, array: NDArray[Any], rows: Rows) -> Self:
        """Fit to `rows` of `array`, of shape [N, H, W], [N, H, W, C] or [N, C, H, W]."""
        shape, whole = _channels_first(array).shape[1:], array.dtype.kind in "uib"
        add: Any = np.sum if whole else np.nansum

        def blocks() -> Iterator[NDArray[np.float64]]:
            for part in _slices(len(rows), array[0].size):
                images = _channels_first(array[rows[part]]).swapaxes(0, 1)
                pixels = images.reshape(shape[0], -1).astype(np.float64)
                yield pixels if whole else np.where(np.abs(pixels) < 1e100, pixels, np.nan)

        count, total, low, high = np.zeros(shape[0]), np.zeros(shape[0]), 0.0, 1.0
        for pixels in blocks():
            count += (~np.isnan(pixels)).sum(axis=1)
            total += add(pixels, axis=1)
            low = float(np.fmin.reduce(pixels, axis=None, initial=low))
            high = float(np.fmax.reduce(pixels, axis=None, initial=high))
        count = np.maximum(count, 1)
        mean = total / count
        squares = sum(add((pixels - mean[:, None]) ** 2, axis=1) for pixels in blocks())
        deviation = np.sqrt(squares / count)
        deviation[deviation <= 1e-12 * np.abs(mean)] = 1.0
        white = 255.0 if array.dtype == np.uint8 and high > 127 else high
        statistics = tuple(mean.tolist()), tuple(deviation.tolist())
        return cls(shape, array.shape[1:], *statistics, low, white)

    @property
    def feature_names(self) -> list[str]:
        """The position of each feature, as ``x[channel,row,column]``."""
        return [f"x[{','.join(map(str, index))}]" for index in np.ndindex(self.shape)]

    def accepts(self, array: NDArray[Any]) -> bool:
        """Tell whether `array` holds images of the training size, in any layout."""
        return array.ndim > 2 and _channels_first(array).shape[1:] == self.shape

    def encode(self, array: NDArray[Any]) -> NDArray[np.float32]:
        """Return the standardised images. A missing pixel is its channel's mean."""
        images = _channels_first(array)
        mean, deviation = np.reshape([self.mean, self.deviation], (2, -1, 1, 1))

        def scaled(pixels: NDArray[Any]) -> NDArray[Any]:
            with np.errstate(over="ignore"):
                values: NDArray[Any] = np.nan_to_num((pixels - mean) / deviation)
            return values.clip(-_PIXEL_BOUND, _PIXEL_BOUND)

        out = np.empty(images.shape, np.float32)
        by_byte = scaled(np.arange(256)).astype(np.float32)
        for rows in _slices(len(array), int(np.prod(self.shape))):
            if array.dtype == np.uint8:
                # Looking a byte up is several times quicker than computing in float64.
                for channel, values in enumerate(by_byte):
                    out[rows, channel] = values.take(images[rows, channel])
            else:
                out[rows] = scaled(images[rows])
        return out

    def restore(self, features: NDArray[Any]) -> NDArray[np.float32]:
        """Undo `encode` for features of shape [..., C, H, W], onto the range 0 to 1."""
        mean, deviation = np.reshape([self.mean, self.deviation], (2, -1, 1, 1))
        pixels = (features * deviation + mean - self.black) / (self.white - self.black)
        return np.asarray(pixels.clip(0, 1), np.float32)

    def state(self) -> dict[str, Any]:
        """Return the encoder as JSON values."""
        return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}


ArrayEncoder = MatrixEncoder | ImageEncoder


def array_encoder_from_state(state: dict[str, Any]) -> ArrayEncoder:
    """Undo either encoder's `state`."""
    if "scaler" in state:
        return MatrixEncoder(
            Scaler.from_state(state["scaler"]),
            tuple(state["gaps"]),
            tuple((column, code) for column, code in state.get("placeholders", ())),
            tuple(state.get("blanks", ())),
        )
    values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in state.items()}
    return ImageEncoder(**values)


def _channels_first(array: NDArray[Any]) -> NDArray[Any]:
    """Return a view as [N, C, H, W]. The last axis is the channels if it has at most four."""
    if array.ndim == 3:
        return array[:, None]
    first, last = array.shape[1], array.shape[3]
    usual = (1, 3)
    channels_last = first not in usual and (last in usual or last <= 4 < first)
    return array.transpose(0, 3, 1, 2) if channels_last else array
