"""Shapley values of a few players."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

EXACT_UP_TO = 7
_EVALUATIONS = 400

V = TypeVar("V", float, Tensor)


def shapley_values(value: Callable[[frozenset[int]], V], players: int) -> list[V]:
    """Return each player's mean gain on joining: over all orders if few, or else a sample.

    Either way they sum to the value of all players less that of none.
    """
    cached, generator = functools.cache(value), torch.Generator().manual_seed(0)
    shares: dict[tuple[frozenset[int], int], float] = {}
    if players <= EXACT_UP_TO:
        orders = [list(order) for order in itertools.permutations(range(players))]
    else:
        pairs = range(math.ceil(_EVALUATIONS / players / 2))
        orders = [torch.randperm(players, generator=generator).tolist() for _ in pairs]
        orders += [order[::-1] for order in orders]
    for order in orders:
        for place, player in enumerate(order):
            step = frozenset(order[:place]), player
            shares[step] = shares.get(step, 0) + 1 / len(orders)
    gains = [0 * cached(frozenset())] * players
    for (before, player), share in shares.items():
        gains[player] = gains[player] + share * (cached(before | {player}) - cached(before))
    return gains
