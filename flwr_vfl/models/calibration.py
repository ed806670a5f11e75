"""Flatten a binary head's highest log-odds to the rate that such rows really have.

A head's log-odds keep rising where even the riskiest rows are positive only so often, and users
act on exactly those rows.
"""

import torch
from torch import Tensor

from flwr_vfl.models.task import Task, rows_of

_BINARY = Task("binary", 2)
_TOP_SHARE = 0.04
_FEWEST_ROWS = 50
_SLOPES = torch.linspace(0.1, 1, 19)


def flatten_top(scores: Tensor, knot_and_slope: Tensor) -> Tensor:
    """Return binary scores ``[n, 2]`` whose log-odds rise above a knot only by that slope."""
    knot, slope = knot_and_slope.to(scores)
    excess = (scores[:, 1] - scores[:, 0] - knot).relu()
    return torch.stack([scores[:, 0], scores[:, 1] - (1 - slope) * excess], dim=1)


def fit_top(scores: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor | None:
    """Return the most likely knot and slope for `flatten_top`, or None if nothing needs it.

    The top rows are few, so pass the training rows too. Their scores fit too well if anything,
    which can only make the correction smaller.
    """
    count = int(_TOP_SHARE * len(targets))
    if count < _FEWEST_ROWS:
        return None
    odds, rows = (scores[:, 1] - scores[:, 0]).topk(count)
    # Below even odds, a knot would cost a rare class its recall.
    choices = [torch.stack([odds[-1].clamp_min(0), slope]) for slope in _SLOPES.to(scores)]
    losses = [
        _BINARY.risk(flatten_top(scores[rows], choice), targets[rows], rows_of(weights, rows))
        for choice in choices
    ]
    best = losses.index(min(losses))
    return choices[best] if losses[best] < losses[-1] else None
