"""How many levels a party has, where it places them, and which one a row leaves as."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from flwr_vfl.models.levels import fit_levels, nearest_level
from flwr_vfl.models.task import Loss
from flwr_vfl.protocol.messages import MAX_LEVELS

Levels = Literal["auto", "off"] | int

_FOR_ONE_SCORE, _FOR_EACH_OF_SEVERAL = 24, 32
# A level of one or two rows would be those rows' own scores.
_ROWS_PER_LEVEL = 4
# Rows that one party is sure of still matter where another party contradicts it.
_LEAST_WEIGHT = 0.05
_FAR_TAIL = 4.0


def level_count(levels: Levels, scores: int | None) -> int | None:
    """Return the most values that a row of this many `scores` leaves as, or None for no limit."""
    if levels != "auto":
        return None if levels == "off" else levels
    is_one = scores in (None, 1)
    return _FOR_ONE_SCORE if is_one else min(MAX_LEVELS, _FOR_EACH_OF_SEVERAL * (scores or 1))


@dataclass(frozen=True)
class Quantiser:
    """Rounds scores ``[rows, outputs]`` so that the `loss` changes least.

    Attributes
    ----------
    loss : str, optional
        None gives plain k-means.
    offset : Tensor or float
        The scores of the base rate, which a party's scores leave out.
    """

    loss: Loss | None
    offset: Tensor | float = 0.0

    def place(self, scores: Tensor, count: int) -> Tensor:
        """Return up to `count` levels, each of which one of the training rows' `scores` gets."""
        if self.loss is None:
            return fit_levels(scores, count)
        count = min(count, max(2 * scores.shape[1], len(scores) // _ROWS_PER_LEVEL))
        if self.loss != "softmax":
            return fit_levels(scores, count, self._cost_of_rounding(scores))
        points, start = self._points(scores), None
        if count >= scores.shape[1]:
            # One level for each class that any row favours, however rare.
            start = _means(points, points.argmax(1))
        which = nearest_level(points, fit_levels(points, count, start=start))
        levels = _means(scores.double().cpu(), which).to(scores)
        used: Tensor = levels[self.nearest(scores, levels).unique()]
        return used

    def nearest(self, scores: Tensor, levels: Tensor) -> Tensor:
        """Return for each row the position of its level."""
        if self.loss != "softmax":
            return nearest_level(scores, levels)
        return nearest_level(self._points(scores), self._points(levels)).to(levels.device)

    def _points(self, scores: Tensor) -> Tensor:
        """Return the probabilities' square roots, whose squared distance is near the log loss."""
        return (scores.double().cpu() + self.offset).softmax(1).sqrt()

    def _cost_of_rounding(self, scores: Tensor) -> Tensor:
        """Return ``[rows]``: how much a small error in a row's scores matters, up to a factor."""
        scores = scores.double().cpu() + self.offset
        if self.loss == "logistic":
            cost = scores[:, 0].sigmoid() * (-scores[:, 0]).sigmoid()
        else:
            # A skewed target is compressed before it is learnt, most of all in its upper tail.
            deviations = (scores - scores.mean(0)) / scores.std(0, correction=0).clamp_min(1e-12)
            cost = 1 + deviations.clamp_max(_FAR_TAIL).exp().mean(1)
        return torch.add(cost, _LEAST_WEIGHT * cost.mean().clamp_min(1e-12))


def _means(rows: Tensor, groups: Tensor) -> Tensor:
    """Return the mean of the `rows` in each of the `groups` ``[n]`` that has any."""
    sizes = groups.bincount()
    sums = rows.new_zeros(len(sizes), rows.shape[1]).index_add(0, groups, rows)
    return sums[sizes > 0] / sizes[sizes > 0, None]
