"""Fit the tables of an additive model, one at a time (Hastie and Tibshirani's backfitting)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.models.task import Task

Floats = NDArray[np.floating]

_MOST_PASSES, _TOLERANCE, _LONGEST_STEP = 60, 2e-4, 1.0
# Precisions of the priors: a slope is about 1, and an absent party's points about its mean.
_SLOPE_PRIOR, _ABSENT_PRIOR = 1.0, 25.0


@dataclass
class Table:
    """One party's points for one score.

    Attributes
    ----------
    knots : ndarray
        The party's score at each level, rising.
    levels : ndarray
        Each training row's level, or ``len(knots)`` where the party is absent.
    points : ndarray
        For each level, and last for absence. They rise with the score, and stay within `bound`.
    """

    output: int
    knots: Floats
    levels: NDArray[np.intp]
    bound: float
    points: Floats

    def improve(self, gradient: Floats, curvature: Floats) -> Floats:
        """Take a Newton step on the rows' loss, and return the change in `points`."""
        from scipy.optimize import isotonic_regression

        size = len(self.points)
        precision = np.bincount(self.levels, curvature, size) + 1e-9
        step = np.bincount(self.levels, gradient, size) / precision
        wanted = self.points - step
        present, weights = self._smoothed(wanted[:-1], precision[:-1])
        present = self.points[:-1] + _shortened(present - self.points[:-1])
        present = isotonic_regression(present, weights=weights).x.clip(-self.bound, self.bound)
        prior = _ABSENT_PRIOR * self._mean(present)
        absent = (precision[-1] * wanted[-1] + prior) / (precision[-1] + _ABSENT_PRIOR)
        before = self.points
        self.points = np.append(present, np.clip(absent, present[0], present[-1]))
        return self.points - before

    def centre(self) -> float:
        """Shift the points towards a mean of zero as far as `bound` allows, and return by what."""
        present = self.points[:-1]
        shift = np.clip(self._mean(present), present[-1] - self.bound, present[0] + self.bound)
        self.points = self.points - shift
        return float(shift)

    def _mean(self, present: Floats) -> float:
        counts = np.bincount(self.levels, minlength=len(self.points))[:-1] + 1e-9
        return float(np.average(present, weights=counts))

    def _smoothed(self, wanted: Floats, precision: Floats) -> tuple[Floats, Floats]:
        """Shrink each level towards a line in the score, as far as chance explains the rest."""
        centred = self.knots - np.average(self.knots, weights=precision)
        mean, spread = np.average(wanted, weights=precision), precision @ centred**2
        slope = (precision @ (centred * wanted) + _SLOPE_PRIOR) / (spread + _SLOPE_PRIOR)
        line = mean + max(float(slope), 0) * centred
        variance = max(0, precision @ (wanted - line) ** 2 - len(wanted)) / precision.sum()
        trust = precision * variance / (precision * variance + 1)
        return line + trust * (wanted - line), precision + 1 / max(variance, 1e-4)


def backfit(tables: Sequence[Table], task: Task, targets: Floats, weights: Floats) -> Floats:
    """Fit the `tables` to `targets` ``[rows, scores]``, and return the base points ``[scores]``."""
    from scipy.special import expit, softmax

    mean = np.average(targets, axis=0, weights=weights)
    share = (mean * len(targets) + 0.5) / (len(targets) + 1)
    base = mean if task.is_regression else np.log(share / (1 - share * (task.kind == "binary")))
    scores = np.tile(base, (len(targets), 1))

    def derivatives(output: int) -> tuple[Floats, Floats]:
        if task.is_regression:
            errors = scores[:, output] - targets[:, output]
            precision = weights / max(float(np.average(errors**2, weights=weights)), 1e-6)
            return precision * errors, precision
        chance = expit(scores[:, 0]) if task.kind == "binary" else softmax(scores, 1)[:, output]
        return weights * (chance - targets[:, output]), weights * chance * (1 - chance)

    for _ in range(_MOST_PASSES):
        before = scores.copy()
        for table in tables:
            scores[:, table.output] += table.improve(*derivatives(table.output))[table.levels]
        for output in range(len(base)):
            gradient, curvature = derivatives(output)
            step = float(np.clip(gradient.sum() / (curvature.sum() + 1e-9), -1, 1))
            base[output] -= step
            scores[:, output] -= step
        if np.abs(scores - before).mean() < _TOLERANCE:
            break
    for table in tables:
        base[table.output] += table.centre()
    return np.asarray(base)


def _shortened(step: Floats) -> Floats:
    """Bound a step, because Newton's overshoots far for a rare class."""
    return step.clip(-_LONGEST_STEP, _LONGEST_STEP)
