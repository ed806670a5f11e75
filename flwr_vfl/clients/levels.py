"""How many levels a party has, and where it places them."""

from typing import Literal

import torch
from torch import Tensor

from flwr_vfl.models.levels import fit_levels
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


def place_levels(
    scores: Tensor, count: int, loss: Loss | None, offset: Tensor | float = 0.0
) -> Tensor:
    """Return up to `count` levels for the training rows' `scores`, closest where `loss` changes.

    `offset` is the score of the base rate, which the scores leave out.
    """
    count = min(count, max(2 * scores.shape[1], len(scores) // _ROWS_PER_LEVEL))
    start = None
    if loss == "softmax" and count >= scores.shape[1]:
        # One level for each class that any row favours, however rare.
        favoured = scores.argmax(1)
        start = torch.stack([scores[favoured == own].mean(0) for own in favoured.unique()])
    return fit_levels(scores, count, _cost_of_rounding(scores.double().cpu() + offset, loss), start)


def _cost_of_rounding(scores: Tensor, loss: Loss | None) -> Tensor:
    """Return ``[rows]``: how much a small error in each row's scores matters, up to a factor."""
    if loss == "logistic":
        curvature = scores[:, 0].sigmoid() * (-scores[:, 0]).sigmoid()
    elif loss == "softmax":
        curvature = 1 - scores.softmax(1).square().sum(1)
    else:
        # A skewed target is compressed before it is learnt, most of all in its upper tail.
        deviations = (scores - scores.mean(0)) / scores.std(0, correction=0).clamp_min(1e-12)
        curvature = 1 + deviations.clamp_max(_FAR_TAIL).exp().mean(1)
    return torch.add(curvature, _LEAST_WEIGHT * curvature.mean().clamp_min(1e-12))
