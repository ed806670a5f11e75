"""The population stability index (PSI), and how large sampling alone makes it.

For the shares ``p`` and ``q`` of the same bins, ``PSI = sum((p - q) * log(p / q))``. Between two
samples of one population, of ``n`` and ``m`` rows, it is about ``1/n + 1/m`` times a chi-squared
variable with one degree of freedom less than there are bins.
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MAX_BINS = 16
MIN_ROWS = 200
# The customary line between a stable population and a shifted one.
SHIFTED = 0.1

# The chance that sampling alone takes any of one source's indices past its limit.
_FALSE_ALARMS = 1e-5
_DECILES = np.arange(1, 10) / 10
# Values this close, in deviations, are one value that was rounded in two ways.
_ROUNDING = 1e-4


def psi(expected: Array, actual: Array) -> Array:
    """Return the index of two tables of counts ``[series, bins]``, for each series."""
    totals = [np.maximum(counts.sum(1, keepdims=True), 1) for counts in (expected, actual)]
    # Half a row of the smaller sample, on both sides, keeps an empty bin finite.
    half = 0.5 / np.minimum(*totals)
    p, q = expected / totals[0] + half, actual / totals[1] + half
    return np.asarray(((p - q) * np.log(p / q)).sum(1))


def limit(freedom: Array, rows: tuple[float, float], gap: Array, least: float) -> Array:
    """Return the index past which each series has shifted.

    Parameters
    ----------
    freedom : ndarray
        Each series' degrees of freedom.
    rows : tuple
        The sizes of the two samples.
    gap : ndarray
        The index that honest rows already have, from `gap_of`.
    least : float
        The smallest index that is worth a warning.
    """
    # Wilson and Hilferty's quantile. A party would pay for importing scipy on every message.
    z, spread = -NormalDist().inv_cdf(_FALSE_ALARMS / len(freedom)), 2 / (9 * freedom)
    noise = freedom * (1 - spread + z * np.sqrt(spread)) ** 3 * (1 / rows[0] + 1 / rows[1])
    # The index is about a squared distance, so the roots add.
    return np.asarray(np.maximum(least, (np.sqrt(noise) + np.sqrt(gap)) ** 2))


def as_rows(weights: Array) -> Array:
    """Scale `weights` to sum to the number of equal rows that would be as informative."""
    weights = weights.astype(float)
    return np.asarray(weights * weights.sum() / np.square(weights).sum())


def gap_of(index: Array, freedom: Array, held_out: Array) -> Array:
    """Return how much of the `index` between training and `held_out` rows is not sampling noise.

    A bottom treats the rows that it learnt from a little differently, which is not drift.
    """
    sizes = np.array([held_out.sum(), (~held_out).sum()])
    if not sizes.all():
        return np.zeros(len(index))
    noise = (freedom + 2 * np.sqrt(2 * freedom)) * (1 / sizes).sum()
    return np.asarray(np.maximum(index - noise, 0))


@dataclass(frozen=True)
class Histograms:
    """The training's distribution of several series of numbers.

    Attributes
    ----------
    edges : ndarray
        ``[series, MAX_BINS - 1]``, filled up with infinity.
    counts : ndarray
        ``[series, MAX_BINS]``.
    gap : ndarray
        ``[series]``, as `gap_of` returns it.
    """

    edges: Array
    counts: Array
    gap: Array

    @classmethod
    def fit(cls, values: Array, held_out: Array, weights: Array | None = None) -> Self:
        """Bin `values` ``[rows, series]`` by deciles, or by value where a series has few.

        `weights` change the counts, and not the bins.
        """
        edges = np.stack([_edges(series) for series in values.T])
        train, rest = _count(values[~held_out], edges), _count(values[held_out], edges)
        counts = train + rest if weights is None else _count(values, edges, as_rows(weights))
        return cls(edges, counts, gap_of(psi(train, rest), _freedom(edges), held_out))

    def count(self, values: Array) -> Array:
        """Return how many of `values` ``[rows, series]`` fall into each bin."""
        return _count(values, self.edges)

    def compare(self, counts: Array, least: float) -> tuple[Array, Array]:
        """Return the index of each series in `counts`, and its limit."""
        rows = self.counts[0].sum(), counts[0].sum()
        return psi(self.counts, counts), limit(_freedom(self.edges), rows, self.gap, least)


def _edges(values: Array) -> Array:
    """Return edges that lie between values, so that rounding moves no common value across one."""
    ordered = np.sort(values[np.isfinite(values)])
    steps = np.flatnonzero(np.diff(ordered) > _ROUNDING * (ordered.std() if len(ordered) else 0))
    if len(steps) >= MAX_BINS:
        steps = np.unique(steps[np.abs(steps[:, None] / len(ordered) - _DECILES).argmin(0)])
    edges = np.full(MAX_BINS - 1, np.inf)
    edges[: len(steps)] = (ordered[steps] + ordered[steps + 1]) / 2
    return edges


def _count(values: Array, edges: Array, weights: Array | None = None) -> Array:
    bins = (values[:, :, None] > edges).sum(2, dtype=np.uint8) + MAX_BINS * np.arange(len(edges))
    each = None if weights is None else weights.repeat(len(edges))
    return np.bincount(bins.ravel(), each, MAX_BINS * len(edges)).reshape(-1, MAX_BINS)


def _freedom(edges: Array) -> Array:
    return np.asarray(np.maximum(np.isfinite(edges).sum(1), 1))
