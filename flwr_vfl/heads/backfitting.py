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
_BINS, _BIN_PRIOR, _PRESSURE = 20, 5.0, 1.5
# A misfit counts if it is this large on average, and its χ² over the bins is beyond chance.
_TOLERATED_ERROR, _CHANCE_CHI_SQUARED = 0.01, 45.0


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


def backfit(
    tables: Sequence[Table],
    task: Task,
    targets: Floats,
    weights: Floats,
    *,
    calibrate: bool = False,
) -> Floats:
    """Fit the `tables` to `targets` ``[rows, scores]``, and return the base points ``[scores]``.

    Under a log link, the targets are multiples of their mean.

    Where the parties' evidence does not simply add up, even the most likely tables give a binary
    task's probabilities a bias that depends on their size. No curve can be applied afterwards,
    since the points must sum to the log-odds. With `calibrate`, such a fit goes on under a penalty
    on that bias, which costs a little of the ranking.
    """
    from scipy.special import expit, softmax

    mean = np.average(targets, axis=0, weights=weights)
    share = (mean * len(targets) + 0.5) / (len(targets) + 1)
    base = mean if task.is_regression else np.log(share / (1 - share * (task.kind == "binary")))
    if task.link.is_log:
        base = np.log(mean.clip(1e-9))
    scores = np.tile(base, (len(targets), 1))

    def derivatives(output: int, pressure: float = 0.0) -> tuple[Floats, Floats]:
        if task.link.is_log:
            value: Floats = np.exp(scores[:, output])
            errors, information = 1 - targets[:, output] / value, value ** (2 - task.link.power)
            dispersion = max(float(np.average(information * errors**2, weights=weights)), 1e-6)
            return weights * information * errors / dispersion, weights * information / dispersion
        if task.is_regression:
            errors = scores[:, output] - targets[:, output]
            precision = weights / max(float(np.average(errors**2, weights=weights)), 1e-6)
            return precision * errors, precision
        chance = expit(scores[:, 0]) if task.kind == "binary" else softmax(scores, 1)[:, output]
        gradient, curvature = (
            weights * (chance - targets[:, output]),
            weights * chance * (1 - chance),
        )
        if pressure:
            bins = _bins(chance)
            bias = np.bincount(bins, gradient) / (np.bincount(bins, curvature) + _BIN_PRIOR)
            return gradient + pressure * curvature * bias[bins], (1 + pressure) * curvature
        return gradient, curvature

    def converge(pressure: float) -> None:
        for _ in range(_MOST_PASSES):
            before = scores.copy()
            for table in tables:
                change = table.improve(*derivatives(table.output, pressure))
                scores[:, table.output] += change[table.levels]
            for output in range(len(base)):
                gradient, curvature = derivatives(output, pressure)
                step = float(np.clip(gradient.sum() / (curvature.sum() + 1e-9), -1, 1))
                base[output] -= step
                scores[:, output] -= step
            if np.abs(scores - before).mean() < _TOLERANCE:
                break

    converge(0.0)
    if calibrate and task.kind == "binary" and _is_biased(expit(scores[:, 0]), targets, weights):
        converge(_PRESSURE)
    for table in tables:
        base[table.output] += table.centre()
    return np.asarray(base)


def _is_biased(chance: Floats, targets: Floats, weights: Floats) -> bool:
    bins = _bins(chance)
    gaps = np.bincount(bins, weights * (chance - targets[:, 0]))
    variances = np.bincount(bins, weights**2 * chance * (1 - chance)) + 1
    is_large = np.abs(gaps).sum() > _TOLERATED_ERROR * weights.sum()
    return bool(is_large and (gaps**2 / variances).sum() > _CHANCE_CHI_SQUARED)


def _bins(chance: Floats) -> NDArray[np.intp]:
    return np.minimum(chance * _BINS, _BINS - 1).astype(np.intp)


def _shortened(step: Floats) -> Floats:
    """Bound a step, because Newton's overshoots far for a rare class."""
    return step.clip(-_LONGEST_STEP, _LONGEST_STEP)
