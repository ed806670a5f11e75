"""Say in plain words how good a model is, and where it is not."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from flwr_vfl.audit.section import Verdict
from flwr_vfl.evaluation.diagnostics import ranks_rows
from flwr_vfl.evaluation.statistics import CALIBRATION_BINS, Scored
from flwr_vfl.models.task import METRIC_NAMES

# Smaller faults are not worth a reader's time, however many rows prove them.
_CALIBRATED, _GROUP_GAP = 0.02, 0.02
_DRAWS = 200


def verdicts(findings: dict[str, Any], scored: Scored) -> Iterator[Verdict]:
    """Yield a verdict on the score, one on any probabilities, and one for each group column."""
    metric, guess = findings["metric"], findings["guessing"]
    score, label = findings["statistics"][metric], METRIC_NAMES[metric]
    low = findings["intervals"].get(metric, [score])[0]
    if low <= guess and ranks_rows(scored):
        yield Verdict(
            "caution",
            f"The model ranks the rows better than chance, though its {label} of {score:.3f} is "
            f"not shown to beat guessing's {guess:.3f}. Use its order, or add rows.",
        )
    elif low <= guess:
        yield Verdict(
            "bad",
            f"The model is not shown to beat guessing: {label} {score:.3f} against {guess:.3f}. "
            "Check the target and that equal ids mean the same row on every side, or add rows.",
        )
    else:
        yield Verdict("good", f"The model beats guessing: {label} {score:.3f} against {guess:.3f}.")
    if (error := findings["statistics"].get("ece")) is not None:
        yield _calibration(error, _error_by_chance(scored))
    for column, lines in findings["groups"].items():
        # A group's R² also falls when its targets vary less, which is no fault of the model.
        if not scored.task.is_regression and (judged := [g for g in lines if g.get("interval")]):
            worst = min(judged, key=lambda group: group["interval"][1])
            if worst["interval"][1] < score and worst["score"] < score - _GROUP_GAP:
                yield Verdict(
                    "caution",
                    f"The model is weaker where {column} is “{worst['group']}”: {label} "
                    f"{worst['score']:.3f}, against {score:.3f} on all rows. Judge whether that is "
                    "good enough for those rows. 'weight' can give them more say in training.",
                )
            else:
                yield Verdict("good", f"No group of {column} scores clearly below all rows.")


def _calibration(error: float, by_chance: float) -> Verdict:
    text = f"Predicted and observed rates differ by {100 * error:.1f} points on average"
    if error <= _CALIBRATED:
        return Verdict("good", f"{text}, so the probabilities can be read as rates.")
    if error <= by_chance:
        return Verdict("good", f"{text}, which chance explains on so few rows.")
    return Verdict(
        "caution",
        f"{text}, so do not read the probabilities as rates. A larger validation_share gives "
        "calibration more rows.",
    )


def _error_by_chance(scored: Scored) -> float:
    """Return the calibration error that exact probabilities stay under 39 times in 40."""
    chances, weight, bins = scored.forecast[0], scored.weight, scored.calibration_bins
    variances = np.bincount(bins, weight**2 * chances * (1 - chances), CALIBRATION_BINS)
    gaps = np.random.default_rng(0).normal(0, np.sqrt(variances), (_DRAWS, CALIBRATION_BINS))
    return float(np.quantile(np.abs(gaps).sum(1), 0.975) / weight.sum())
