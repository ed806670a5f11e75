"""Robust scaling of numeric columns with heavy tails, infinities and missing values."""

from dataclasses import astuple, dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

from flwr_vfl.data.cells import Floats

# No scaled value is further than this from zero.
BOUND = 8.0
_BEND = 7.0
# Values within this many robust deviations of the median are left nearly linear.
_KNEE = 3.0
# A column that is nearly always one value is not scaled up to unit variance.
_SMALLEST_DEVIATION = 0.02
# Keeps squares finite.
_LARGEST = 1e150
_Stored = Annotated[
    Floats, PlainValidator(lambda v: np.array(v, float)), PlainSerializer(np.ndarray.tolist)
]


@dataclass(frozen=True)
class Scaler:
    """Per column, ``(asinh((x - centre) / spread) - mean) / deviation``, within `BOUND`.

    The centre is the median and the spread comes from the quartiles, so outliers move neither.
    The inverse hyperbolic sine is linear near zero and logarithmic far from it. A missing value
    becomes the median, and an infinite one the most extreme finite value of the training rows.
    Beyond `bend`, values approach the bound without reaching it, so that they keep their order.
    """

    centre: _Stored
    spread: _Stored
    low: _Stored
    high: _Stored
    mean: _Stored
    deviation: _Stored
    bend: float = BOUND

    @classmethod
    def fit(cls, values: Floats) -> Self:
        """Fit to `values` of shape [rows, columns], in which NaN is missing."""
        finite = np.where(np.isfinite(values), values.clip(-_LARGEST, _LARGEST), np.nan)
        low, lower, centre, upper, high = _quantiles(finite, [0, 0.25, 0.5, 0.75, 1])
        spread = (upper - lower) / 1.349
        # Where most rows share one value, the others set the scale.
        flat = np.flatnonzero(spread <= 1e-9 * (high - low))
        distance = np.abs(finite[:, flat] - centre[flat])
        typical = _quantiles(np.where(distance > 0, distance, np.nan), [0.5])[0]
        spread[flat] = np.where(spread[flat] > 1e-3 * typical, spread[flat], typical)
        spread = _KNEE * np.where(spread > 0, spread, 1.0)
        softened = cls(centre, spread, low, high, centre, spread)._soften(values)
        deviation = np.maximum(softened.std(axis=0), _SMALLEST_DEVIATION)
        # Training says nothing about a constant column, so it stays zero whatever comes later.
        deviation[low == high] = _LARGEST
        return cls(centre, spread, low, high, softened.mean(axis=0), deviation, _BEND)

    @classmethod
    def join(cls, scalers: list[Self]) -> Self:
        """Return one scaler for the columns of all `scalers`, side by side."""
        arrays: Any = map(np.concatenate, zip(*(astuple(s)[:-1] for s in scalers), strict=True))
        return replace(cls(*arrays), bend=_BEND)

    def transform(self, values: Floats) -> Floats:
        """Scale `values` of shape [rows, columns]."""
        scaled = self._soften(values)
        scaled -= self.mean
        scaled /= self.deviation
        far = np.abs(scaled) > self.bend
        excess, room = np.abs(scaled[far]) - self.bend, BOUND - self.bend
        scaled[far] = np.copysign(self.bend + room * excess / (room + excess), scaled[far])
        return scaled

    def exact(self, values: Floats, column: int = 0) -> NDArray[np.float32]:
        """Return the features that the `values` of one column become."""
        own = {k: v[column : column + 1] for k, v in vars(self).items() if k != "bend"}
        return replace(self, **own).transform(values[:, None])[:, 0].astype(np.float32)

    def _soften(self, values: Floats) -> Floats:
        if not np.isfinite(values).all():
            values = np.where(np.isinf(values), values.clip(self.low, self.high), values)
            values = np.where(np.isnan(values), self.centre, values)
        with np.errstate(over="ignore"):
            scores: Floats = (values - self.centre) / self.spread
        # The same as `numpy.arcsinh`, which most processors run several times slower.
        size = np.minimum(np.abs(scores), _LARGEST)
        size += np.sqrt(size * size + 1)
        return np.copysign(np.log(size, out=size), scores, out=scores)


def _quantiles(values: Floats, shares: list[float]) -> Floats:
    """Return ``[shares, columns]``: quantiles without the NaNs, and zeros for a column of NaNs."""
    filled = np.where(np.isnan(values).all(axis=0), 0.0, values)
    return np.nanquantile(filled, shares, axis=0).reshape(len(shares), -1)
