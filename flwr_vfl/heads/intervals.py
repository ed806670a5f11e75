"""The exact range of an additive model's answer when some parties may send anything.

Each party moves only its own points, and only within its range. So the extremes are reached with
the liars at the ends of their ranges; ``docs/scorecards.md`` has the proof.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from flwr_vfl.models.task import Task

# Float32 sums can differ by this much, so a narrower margin proves nothing.
_ROUNDING = 1e-5


@dataclass
class Interval:
    """For each row, the lowest and highest probability or standardised value of the first target.

    Attributes
    ----------
    certified : Tensor, optional
        Whether the class stays the same throughout. None for a regression.
    """

    low: Tensor
    high: Tensor
    certified: Tensor | None


def exact_interval(
    task: Task, scores: Tensor, below: Tensor, above: Tensor, liars: int
) -> Interval:
    """Return the range over all that any `liars` of the untrusted parties could have sent.

    Parameters
    ----------
    scores : Tensor
        ``[rows, outputs]``, the head's.
    below, above : Tensor
        ``[rows, untrusted parties, scores]``: how far each party's points can fall and rise.
    """
    scores, below, above = scores.double(), below.double(), above.double()
    liars = min(liars, below.shape[1])
    if task.kind == "multiclass":
        return _of_the_predicted_class(scores, below, above, liars)
    score = scores[:, 0] if task.is_regression else scores[:, 1] - scores[:, 0]
    low = score - below[:, :, 0].topk(liars).values.sum(1)
    high = score + above[:, :, 0].topk(liars).values.sum(1)
    if task.is_regression:
        return Interval(low, high, None)
    threshold = torch.tensor(task.threshold).double().logit()
    certified = (low > threshold + _ROUNDING) | (high < threshold - _ROUNDING)
    return Interval(low.sigmoid(), high.sigmoid(), certified)


def _of_the_predicted_class(scores: Tensor, below: Tensor, above: Tensor, liars: int) -> Interval:
    is_own = torch.nn.functional.one_hot(scores.argmax(1), scores.shape[1]).bool()
    against, towards = above.where(~is_own[:, None], -below), above.where(is_own[:, None], -below)
    lows, highs, margins = [], [], []
    for members in map(list, itertools.combinations(range(below.shape[1]), liars)):
        worst, best = (scores + moves[:, members].sum(1) for moves in (against, towards))
        lows.append(worst.softmax(1)[is_own])
        highs.append(best.softmax(1)[is_own])
        margins.append(worst[is_own] - worst.masked_fill(is_own, -torch.inf).amax(1))
    certified = torch.stack(margins).amin(0) > _ROUNDING
    return Interval(torch.stack(lows).amin(0), torch.stack(highs).amax(0), certified)
