"""The charts of a model's held-out rows, and of its training."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from sklearn.metrics import precision_recall_curve, roc_curve

from flwr_vfl.audit.performance.tables import Line
from flwr_vfl.audit.section import plain
from flwr_vfl.evaluation.statistics import Scored

_BLUE, _MOST_CURVES = "#2b6cb0", 10
_REFERENCE: dict[str, Any] = {"color": "#555", "linestyle": ":", "linewidth": 1}


def ranking_chart(scored: Scored) -> Figure:
    """Draw a binary model's ROC and precision-recall curves, each beside guessing."""
    figure, (roc, precise) = _panels(2)
    rows = scored.truth, scored.ranking
    roc.plot(*roc_curve(*rows, sample_weight=scored.weight)[:2], color=_BLUE)
    roc.plot([0, 1], [0, 1], **_REFERENCE)
    roc.set(title="ROC", xlabel="negatives flagged", ylabel="positives found (recall)")
    precision, recall, _ = precision_recall_curve(*rows, sample_weight=scored.weight)
    precise.step(recall[:-1], precision[:-1], where="post", color=_BLUE)
    precise.axhline(np.average(scored.truth, weights=scored.weight), **_REFERENCE)
    precise.set(title="Precision and recall", xlabel="positives found (recall)")
    precise.set(ylabel="flagged rows that are positive", xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    _in_percent(roc, precise)
    return figure


def calibration_chart(scored: Scored, deciles: list[Line]) -> Figure:
    """Draw each decile's observed mean over its predicted one, and the gains or the errors."""
    has_gains, is_regression = "captured" in deciles[0], scored.task.is_regression
    figure, (axes, *others) = _panels(1 + (has_gains or is_regression))
    predicted, observed = ([line[key] for line in deciles] for key in ("predicted", "observed"))
    ends = min(predicted + observed), max(predicted + observed)
    axes.plot(ends, ends, **_REFERENCE)
    axes.plot(predicted, observed, "o-", color=_BLUE, markersize=4)
    axes.set(title="Calibration, by decile", xlabel="predicted", ylabel="observed")
    if is_regression:
        errors = np.subtract(*scored.forecast)
        shares = scored.weight / scored.weight.sum()
        others[0].hist(errors, 40, weights=shares, color=_BLUE)
        others[0].set(title="Errors", xlabel="predicted less observed", ylabel="rows")
        others[0].yaxis.set_major_formatter(PercentFormatter(1))
        for panel in (axes, *others):
            panel.xaxis.set_major_locator(MaxNLocator(4))
        return figure
    if has_gains:
        covered, captured = ([0, *(d[key] for d in deciles)] for key in ("covered", "captured"))
        others[0].plot([0, 1], [0, 1], **_REFERENCE)
        others[0].plot(covered, captured, "o-", color=_BLUE, markersize=4)
        others[0].set(title="Gains", xlabel="rows, highest score first", ylabel="positives found")
    _in_percent(axes, *others)
    return figure


def history_chart(history: list[dict[str, Any]]) -> Figure:
    """Draw the validation loss of each set of parties that trained together."""
    figure = Figure(figsize=(8, 2.6))
    axes = figure.subplots()
    for team in list(history[0]["teams"])[:_MOST_CURVES]:
        losses = {e["round"]: e["teams"][team] for e in history if team in e["teams"]}
        label = "all parties" if "|" in team else plain(team)
        axes.plot(list(losses), list(losses.values()), ".-", label=f" {label}")
    axes.set(xlabel="round", ylabel="validation loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(4.2 * count, 3.2), layout="constrained")
    panels = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _in_percent(*panels: Axes) -> None:
    for axes in panels:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
