"""Label privacy for a regression: randomised response on quantile bins of the target.

It follows RR-on-bins (Ghazi et al., 2023). The bins' edges come from the labels, so a part of the
budget goes to choosing them, by the exponential mechanism.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.privacy.keystream import keyed_uniform
from flwr_vfl.privacy.randomized_response import flip_labels
from flwr_vfl.randomness import derive_key

EDGE_SHARE, _MOST_BINS = 0.1, 16
_INT32 = np.iinfo(np.int32)


def binned_response(
    values: NDArray[np.floating],
    is_training: NDArray[np.bool_],
    ids: Sequence[str],
    epsilon: float,
    key: bytes,
) -> NDArray[np.float64]:
    """Return ε-differentially private stand-ins ``[rows]`` for one target's `values`.

    Each is a standard normal's quantile for the row's noisy bin, so it holds no other statistic.
    """
    bins = min(_MOST_BINS, max(2, round(math.exp(min(epsilon, 10) / 2) + 0.4)))
    key, ranks = derive_key(key, "bins", float(epsilon).hex()), _as_integers(values)
    draws = keyed_uniform(key, (str(edge).encode() for edge in range(1, bins)), 2).numpy()
    budget, known = EDGE_SHARE * epsilon / (bins - 1), np.sort(ranks[is_training])
    edges = [_private_quantile(known, i / bins, budget, *u) for i, u in enumerate(draws, 1)]
    true = np.searchsorted(np.sort(edges), ranks, side="right")
    # Under the same coins, a row's answer would change with the edges only if it was the truth.
    coins = derive_key(key, "edges", *edges)
    noisy = flip_labels(true, ids, bins, (1 - EDGE_SHARE) * epsilon, coins)
    return np.array([NormalDist().inv_cdf((i + 0.5) / bins) for i in range(bins)])[noisy]


def _as_integers(values: NDArray[np.floating]) -> NDArray[np.int64]:
    """Number all float32 values in order, which gives a range that does not depend on the data."""
    with np.errstate(over="ignore"):
        bits = values.astype(np.float32).view(np.int32).astype(np.int64)
    return np.where(bits < 0, _INT32.min - bits, bits)


def _private_quantile(
    ranks: NDArray[np.int64], level: float, epsilon: float, first: float, second: float
) -> int:
    """Draw an edge by how near the count of sorted `ranks` below it comes to the wanted one."""
    ends = np.concatenate([[_INT32.min], ranks, [_INT32.max]])
    sizes, misses = np.diff(ends), np.abs(np.arange(len(ranks) + 1) - level * len(ranks))
    with np.errstate(divide="ignore"):
        odds = np.log(sizes) - epsilon * misses / 2
    chances = np.cumsum(np.exp(odds - odds.max()))
    gap = np.searchsorted(chances, first * chances[-1])
    return int(ends[gap] + 1 + second * sizes[gap])
