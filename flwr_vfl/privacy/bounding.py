"""Bring targets and weights into [0, 1], by maps that are themselves differentially private.

A row's result then depends on other rows' labels only through what the accountant has released.
"""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.privacy.accountant import Accountant

Floats = NDArray[np.float64]

_BITS = 32
# A search goes astray only where the noise of a count exceeds its distance from the wanted one.
_SAFE_DEVIATIONS = 3.5
_QUANTILE_SHARES, _WEIGHT_SHARE = (0.04, 0.6), 0.04
# A tail's part of the range grows to this as the gaps between quantiles widen towards it.
_HEAVY_TAIL_ROOM, _HEAVY_TAIL_GROWTH = 0.32, (1.6, 2.6)
_PLACES = (0, 0.18, 0.5, 0.82, 1)
_OCTAVES, _HEAVY_DEVIATIONS, _HEAVY_SHARE = 64, 4.5, 0.05


def bound_values(values: Floats, accountant: Accountant) -> Floats:
    """Map each column of a regression's targets ``[rows, outputs]`` into [0, 1], keeping its order.

    Between private quantiles the map is linear. Beyond them it flattens without becoming constant,
    so that a heavy tail stays apart and leaves the other rows most of the range.
    """
    rows, outputs = values.shape
    # Five quantiles if the least share of the budget can find those at 10% and 90%, or else two.
    for count, tail in ((5, 0.1), (2, 0.25)):
        sensitivity = math.sqrt(_BITS * count * outputs)
        needed = (_SAFE_DEVIATIONS * sensitivity / (accountant.mu * tail * rows)) ** 2
        if needed <= _QUANTILE_SHARES[0]:
            break
    release = accountant.allot("quantiles", float(np.clip(needed, *_QUANTILE_SHARES)), sensitivity)
    tail = float(np.clip(_SAFE_DEVIATIONS * release.deviation / rows, 0.01, 0.25))
    scores = np.linspace(-1, 1, count) * NormalDist().inv_cdf(1 - tail)
    levels = np.array([NormalDist().cdf(score) for score in scores])
    noise = release.noise(outputs, _BITS, count)
    columns = (
        _squash(column, _quantiles(column, levels, own), 0.05 + 0.7 * tail)
        for column, own in zip(values.T, noise, strict=True)
    )
    return np.stack(list(columns), axis=1)


def _quantiles(values: Floats, levels: Floats, noise: Floats) -> Floats:
    """Search all float32 values by bisection, with one noisy count for each bit of each level."""
    ordered, found = np.sort(values), np.full(len(levels), -(2**31))
    for bit, draws in zip(reversed(range(_BITS)), noise, strict=True):
        below = np.searchsorted(ordered, _as_floats(found + 2**bit)) + draws
        found += 2**bit * (below < levels * len(values))
    return np.sort(_as_floats(found))


def _as_floats(numbers: NDArray[np.int64]) -> Floats:
    """Return the finite float32 values that have these places in their order, with 0 at 0."""
    sizes = np.abs(numbers).clip(max=0x7F7FFFFF).astype(np.int32).view(np.float32)
    return np.asarray(np.sign(numbers) * sizes.astype(float))


def _squash(values: Floats, knots: Floats, least_room: float) -> Floats:
    # Many equal values, such as claims of zero, are one knot.
    # The knots near the median lie further apart, since most rows are there.
    places = np.array(_PLACES if len(knots) == len(_PLACES) else (0.0, 1.0))
    knots, tied = np.unique(knots, return_inverse=True)
    places = np.r_[0, (np.bincount(tied, places) / np.bincount(tied))[1:]]
    gaps = np.diff(knots) if len(knots) > 1 else np.maximum(np.abs(knots) * 1e-6, 1e-30)
    low, below = _tail(knots[0] - values, gaps, least_room)
    high, above = _tail(values - knots[-1], gaps[::-1], least_room)
    heights = low + (1 - low - high) * places
    return np.asarray(np.interp(values, knots, heights) - low * below + (1 - heights[-1]) * above)


def _tail(excess: Floats, gaps: Floats, least_room: float) -> tuple[float, Floats]:
    """Return a tail's part of the range, and how far into it each row lies, from 0 to 1.

    `gaps` between the knots begin with the outermost. The tail is logarithmic for about two more
    gaps of the same growth, and then levels off.
    """
    growth = float(np.clip(gaps[0] / gaps[1], 1, 4)) if len(gaps) > 1 else 1
    room = np.interp(growth, _HEAVY_TAIL_GROWTH, (least_room, max(least_room, _HEAVY_TAIL_ROOM)))
    depth = np.log1p(excess.clip(min=0) / gaps[0]) / np.log1p(growth + growth**2)
    return float(room), depth / (1 + depth**4) ** 0.25


def bound_weights(
    weights: Floats, classes: NDArray[np.int64], count: int, accountant: Accountant
) -> Floats:
    """Return `weights` as shares of a weight that is large for the row's class, and at most 1.

    So a weight that depends on the class alone has no effect here. It only shifts the base rate,
    which the head learns from the true weights.
    """
    release = accountant.allot("weights", _WEIGHT_SHARE, math.sqrt(2))
    counts, is_used = release.noise(count, _OCTAVES), weights > 0
    octaves = np.floor(np.log2(weights[is_used])).clip(-_OCTAVES // 2, _OCTAVES // 2 - 1)
    np.add.at(counts, (classes[is_used], octaves.astype(int) + _OCTAVES // 2), 1)
    counts *= counts > _HEAVY_DEVIATIONS * release.deviation
    is_large = counts[:, ::-1].cumsum(1) > _HEAVY_SHARE * counts.sum(1, keepdims=True)
    # A class that is too rare for any count to stand out keeps its rows at full weight.
    caps = np.where(is_large.any(1), 2.0 ** (_OCTAVES // 2 - 1 - is_large.argmax(1)), 1e-300)
    return np.asarray(np.minimum(weights, caps[classes]) / caps[classes])
