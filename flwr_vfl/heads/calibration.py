"""Make a head's probabilities match the rates that such rows really have.

Both corrections rise with the head's scores, so they change no ranking. They come before the
defence's last stage, so a certificate is about the calibrated answer.
"""

import numpy as np
import torch
from torch import Tensor, nn

from flwr_vfl.models.task import Task, rows_of

_BINARY = Task("binary", 2)
_TOP_SHARE = 0.04
_FEWEST_ROWS = 50
_SLOPES = torch.linspace(0.1, 1, 19)
# The deviations of the priors on the slope's logarithm and on the shift.
_PRIOR = np.array([0.25, 0.5])
_LEAST_GAIN = 2.0


def rescale(scores: Tensor, slope_and_shift: Tensor) -> Tensor:
    """Return logits ``[n, classes]`` times the slope, with the shift added to the last class's."""
    slope, shift = slope_and_shift.to(scores)
    return nn.functional.pad(shift[None], (scores.shape[1] - 1, 0)).addcmul(scores, slope)


def fit_rescaling(
    task: Task,
    scores: Tensor,
    targets: Tensor,
    weights: Tensor | None = None,
    *,
    keep_slope: bool = False,
) -> Tensor | None:
    """Return the slope and shift for `rescale`, or None if these held-out rows show no need.

    This is Platt scaling for two classes, and temperature scaling, with no shift, for more. It is
    used only if it raises the log-likelihood by more than chance does, since a head that is
    calibrated already would only gain the noise of these rows.
    """
    from scipy.optimize import minimize

    scores, targets = scores.detach().cpu().double(), targets.cpu()
    free = np.array([not keep_slope, task.kind == "binary"])
    others = len(targets) - int(targets.bincount(minlength=1).max())
    if others < _FEWEST_ROWS or not free.any() or not scores.isfinite().all():
        return None
    if weights is not None:
        # They then sum to the number of equal rows that would be as informative.
        weights = weights.cpu().double()
        weights = weights * weights.sum() / weights.square().sum()

    def mapping(values: np.ndarray) -> Tensor:
        log_slope, shift = values * free
        return torch.tensor([np.exp(log_slope), shift])

    def loss(values: np.ndarray) -> float:
        losses = task.losses(rescale(scores, mapping(values)), targets, weights)
        return float(losses.sum() + np.square(values / _PRIOR).sum() / 2)

    best = minimize(loss, np.zeros(2), method="L-BFGS-B", bounds=[(-2, 2), (-5, 5)])
    return mapping(best.x) if loss(np.zeros(2)) - best.fun > _LEAST_GAIN else None


def flatten_top(scores: Tensor, knot_and_slope: Tensor) -> Tensor:
    """Return binary scores ``[n, 2]`` whose log-odds rise above a knot only by that slope."""
    knot, slope = knot_and_slope.to(scores)
    excess = (scores[:, 1] - scores[:, 0] - knot).relu()
    return torch.stack([scores[:, 0], scores[:, 1] - (1 - slope) * excess], dim=1)


def fit_top(scores: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor | None:
    """Return the most likely knot and slope for `flatten_top`, or None if nothing needs it.

    A head's log-odds keep rising where even the riskiest rows are positive only so often, and users
    act on exactly those rows. They are few, so pass the training rows too. Their scores fit too
    well if anything, which can only make the correction smaller.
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
