"""Held-out rows' scores by decile, threshold, class and group. Every share is weighted."""

from typing import Any

import numpy as np

from flwr_vfl.data.labels.groups import FEWEST_ROWS, Groups
from flwr_vfl.evaluation.bootstrap import Bootstrap, interval
from flwr_vfl.evaluation.statistics import Floats, Scored

Line = dict[str, Any]

_FLAGGED_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)
# With fewer rows of either class, an AUC means little and the bootstrap does not show it.
FEWEST_OF_A_CLASS = 10
_CONFIDENCES = (0.99, 0.95, 0.9, 0.8, 0.5, 0.0)


def deciles(scored: Scored) -> list[Line]:
    """Return tenths of the rows, highest prediction first. Rows with equal scores stay together.

    ``captured`` is the share of all positives in this tenth and the higher ones, and ``lift`` its
    rate of positives over that of all rows.
    """
    (claimed, actual), weight, is_binary = scored.forecast, scored.weight, _is_binary(scored)
    levels = np.unique_inverse(-(scored.ranking if is_binary else claimed))[1]
    shares = np.bincount(levels, weight) / weight.sum()
    tenths = (10 * (shares.cumsum() - shares / 2)).astype(int).clip(max=9)[levels]
    lines = []
    for tenth in np.unique(tenths):
        line = {"decile": int(tenth) + 1, **_forecast(scored[tenths == tenth])}
        if is_binary and (positives := weight @ actual):
            line["captured"] = float((weight * actual)[tenths <= tenth].sum() / positives)
            line["covered"] = float(weight[tenths <= tenth].sum() / weight.sum())
            line["lift"] = float(line["observed"] * weight.sum() / positives)
        lines.append(line)
    return lines


def thresholds(scored: Scored) -> list[Line]:
    """Return a binary model's decisions at its own threshold, and at some that flag 1% to 50%."""
    chances, own = scored.forecast[0], scored.task.threshold
    cuts = np.quantile(
        chances, 1 - np.array(_FLAGGED_SHARES), method="inverted_cdf", weights=scored.weight
    )
    rounded = {float(f"{cut:.3g}") for cut in cuts} - {0.0, 1.0}
    return [
        {"threshold": cut, "is_current": cut == own, **_decisions(scored, chances > cut)}
        for cut in sorted({own, *rounded}, reverse=True)
    ]


def confidences(scored: Scored) -> list[Line]:
    """Return how many rows a model of many classes is sure of, and how often it is then right."""
    (claimed, right), weight = scored.forecast, scored.weight
    return [
        {
            "threshold": cut,
            "share": _mean(claimed >= cut, weight),
            "accuracy": _mean(right, weight * (claimed >= cut)),
        }
        for cut in _CONFIDENCES
    ]


def groups(scored: Scored, column: Groups, metric: str) -> list[Line]:
    """Return each group's `metric` and rates. A group that is too small has only its size."""
    lines = []
    for code in np.unique(column.codes):
        rows = scored[column.codes == code]
        line: Line = {"group": column.names[code], "rows": len(rows)}
        if len(rows) >= FEWEST_ROWS:
            line |= _forecast(rows)
            line |= _decisions(rows, rows.decided == 1) if _is_binary(rows) else {}
            measured = rows.task.measure(rows.scores, rows.targets, rows.weights)
            rarer = np.bincount(rows.truth, minlength=2).min() if metric == "auc" else len(rows)
            if rarer >= FEWEST_OF_A_CLASS and (score := measured.get(metric)) is not None:
                deviations = Bootstrap(rows.task, rows.targets).deviations(rows, metric)[metric]
                bounds = -np.inf if rows.task.is_regression else 0, 1
                line |= {"score": score, "interval": interval(score, deviations, bounds)}
        lines.append(line)
    return lines


def _forecast(scored: Scored) -> Line:
    predicted, observed = (_mean(values, scored.weight) for values in scored.forecast)
    return {"rows": len(scored), "predicted": predicted, "observed": observed}


def _decisions(scored: Scored, flagged: np.ndarray) -> Line:
    positive, weight = scored.truth == 1, scored.weight
    return {
        "flagged": _mean(flagged, weight),
        "precision": _mean(positive, weight * flagged),
        "recall": _mean(flagged, weight * positive),
        "false_positive_rate": _mean(flagged, weight * ~positive),
    }


def _mean(values: np.ndarray, weight: Floats) -> float | None:
    return float(weight @ values / weight.sum()) if weight.any() else None


def _is_binary(scored: Scored) -> bool:
    return scored.task.kind == "binary"
