"""Intervals for `flwr_vfl.evaluation.statistics`, by the Poisson bootstrap.

scikit-learn sorts the rows anew for each resample, which would add seconds to every training. Here
a resample is one row of a matrix of counts, and each statistic is computed for all of them at once.
"""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flwr_vfl.evaluation.statistics import CALIBRATION_BINS, Floats, Scored
from flwr_vfl.models.task import Task

_MOST_ROWS, _FEWEST_PER_STRATUM = 12_000, 10
_UNBOUNDED = (0.0, np.inf)
_BOUNDS = {
    **dict.fromkeys(("log_loss", "rmse", "mae"), _UNBOUNDED),
    "brier": (0.0, 2.0),
    "r2": (-np.inf, 1.0),
    "bias": (-np.inf, np.inf),
}


class Bootstrap:
    """Resamples of some rows. Models that are scored on the same one can be compared in pairs.

    Of many rows only a sample takes part, in which rare classes are kept whole. Each row is then
    drawn as often as the rows that it stands for, so the spread is that of all rows. This is the
    bag of little bootstraps (Kleiner et al., 2014), with one bag.
    """

    def __init__(self, task: Task, targets: Tensor, resamples: int = 400, seed: int = 0) -> None:
        generator, strata = np.random.default_rng(seed), task.strata(targets.cpu()).numpy()
        sizes = np.bincount(strata)
        most = max(_FEWEST_PER_STRATUM, _MOST_ROWS // max(1, int((sizes > 0).sum())))
        stands_for = np.maximum(1, sizes / most)[strata]
        if len(strata) <= _MOST_ROWS:
            stands_for = np.ones(len(strata))
        self._rows = np.flatnonzero(generator.random(len(strata)) * stands_for < 1)
        expected = stands_for[self._rows]
        drawn = generator.poisson(expected, (resamples, len(expected)))
        self._counts = np.vstack([expected, drawn], dtype=np.float32)

    def deviations(self, scored: Scored, only: str | None = None) -> dict[str, Floats]:
        """Return how far each resample moves each statistic, or at least the one named `only`.

        The deviation is NaN in a resample that does not define the statistic.
        """
        scored = scored[self._rows]
        counts = self._counts * scored.weight
        with np.errstate(divide="ignore", invalid="ignore"):
            found = {
                name: counts @ terms / counts.sum(1) for name, terms in scored.losses().items()
            }
            if only not in found:
                found |= _BY_KIND[scored.task.kind](scored, counts)
            return {name: values[1:] - values[0] for name, values in found.items()}

    def intervals(self, scored: Scored, values: Mapping[str, float]) -> dict[str, list[float]]:
        """Return the 95% interval of each statistic in `values`."""
        deviations = self.deviations(scored) if values else {}
        found = {
            name: interval(value, deviations[name], _BOUNDS.get(name, (0.0, 1.0)))
            for name, value in values.items()
            if name in deviations
        }
        return {name: ends for name, ends in found.items() if ends}


def interval(
    value: float, deviations: Floats, bounds: tuple[float, float] = (-np.inf, np.inf)
) -> list[float] | None:
    """Return the 95% percentile interval around `value`, or None if no resample defines it."""
    if not (finite := np.isfinite(deviations)).any():
        return None
    low, high = np.quantile(deviations[finite], [0.025, 0.975])
    return [max(bounds[0], value + float(min(low, 0))), min(bounds[1], value + float(max(high, 0)))]


def _binary(scored: Scored, counts: Floats) -> dict[str, Floats]:
    # Rows with equal scores share a level, and the highest score comes first.
    distinct, levels = np.unique(-scored.ranking, return_inverse=True)
    positives = _sums(counts, scored.truth == 1, levels, len(distinct))
    negatives = _sums(counts, scored.truth == 0, levels, len(distinct))
    hits, misses = positives.cumsum(1), negatives.cumsum(1)
    total, others = hits[:, -1], misses[:, -1]
    precision = hits / np.maximum(hits + misses, np.finfo(float).tiny)
    return {
        "auc": (negatives * (hits - positives / 2)).sum(1) / (total * others),
        "pr_auc": (positives * precision).sum(1) / total,
        "ks": np.abs(hits / total[:, None] - misses / others[:, None]).max(1),
        "ece": _calibration_error(scored, counts),
    }


def _multiclass(scored: Scored, counts: Floats) -> dict[str, Floats]:
    truth, classes, every = scored.truth, scored.task.outputs, np.ones(len(scored), bool)
    right = _sums(counts, scored.decided == truth, truth, classes)
    held, called = (_sums(counts, every, labels, classes) for labels in (truth, scored.decided))
    return {
        "balanced_accuracy": np.nansum(right / held, 1) / (held > 0).sum(1),
        "macro_f1": np.nansum(2 * right / (held + called), 1) / (held + called > 0).sum(1),
        "ece": _calibration_error(scored, counts),
    }


def _regression(scored: Scored, counts: Floats) -> dict[str, Floats]:
    shares, truth = counts / counts.sum(1, keepdims=True), scored.truth - scored.truth.mean(0)
    errors = shares @ np.square(scored.decided - scored.truth)
    variance = shares @ np.square(truth) - np.square(shares @ truth)
    # A resample of one distinct value has no variance but for rounding.
    variance[variance <= 1e-9 * truth.var(0)] = np.nan
    return {"r2": (1 - errors / variance).mean(1), "rmse": np.sqrt(errors[:, 0])}


def _calibration_error(scored: Scored, counts: Floats) -> Floats:
    claimed, actual = scored.forecast
    gaps = _sums(counts, claimed - actual, scored.calibration_bins, CALIBRATION_BINS)
    return np.asarray(np.abs(gaps).sum(1) / counts.sum(1))


def _sums(
    counts: Floats, values: NDArray[np.generic], groups: NDArray[np.integer], size: int
) -> Floats:
    """Return ``[resamples, size]``: each resample's sum of `values` in each group."""
    terms = torch.from_numpy(counts * values.astype(np.float64))
    return terms.new_zeros(len(counts), size).index_add_(1, torch.tensor(groups), terms).numpy()


_BY_KIND = {"binary": _binary, "multiclass": _multiclass, "regression": _regression}
