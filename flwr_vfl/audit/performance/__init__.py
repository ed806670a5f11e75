"""How well a model predicts its held-out rows. It needs the label holder's store alone."""

from collections.abc import Sequence
from typing import Any

from flwr_vfl.audit.performance import charts, tables
from flwr_vfl.audit.performance.verdicts import verdicts
from flwr_vfl.audit.results import Results
from flwr_vfl.audit.section import Section, picture, render
from flwr_vfl.data.labels.groups import FEWEST_ROWS, Groups
from flwr_vfl.data.names import Names, listing, quote
from flwr_vfl.errors import InputError
from flwr_vfl.evaluation.held_out import MOST_GROUP_COLUMNS
from flwr_vfl.evaluation.statistics import STATISTIC_NAMES


def audit_performance(results: Results, group_columns: Sequence[str]) -> Section:
    """Return the data, the statistics and the tables, overall and by each of `group_columns`."""
    scored, metrics, target = results.evaluation.scored, results.metrics, results.target
    groups = dict(_groups(results, column) for column in group_columns)
    findings: dict[str, Any] = {
        "part": results.part,
        "rows": len(scored),
        "metric": results.metric,
        "guessing": results.guessing,
        "statistics": results.statistics,
        "intervals": results.intervals,
        "deciles": tables.deciles(scored),
        "groups": {name: tables.groups(scored, g, results.metric) for name, g in groups.items()},
    }
    drawn = {"calibration": charts.calibration_chart(scored, findings["deciles"])}
    if target.kind == "binary":
        findings["thresholds"] = tables.thresholds(scored)
        if scored.truth.min() < scored.truth.max():
            drawn["ranking"] = charts.ranking_chart(scored)
    elif target.kind == "multiclass":
        findings["confidences"] = tables.confidences(scored)
        findings["classes"] = scored.by_class(target.classes)
    if len(history := metrics.get("history", [])) > 1 and history[0]["teams"]:
        drawn["history"] = charts.history_chart(history)
    html = render(
        "performance.html",
        **findings,
        metrics=metrics,
        target=target,
        names=STATISTIC_NAMES,
        fewest_rows=FEWEST_ROWS,
        fewest_of_a_class=tables.FEWEST_OF_A_CLASS,
        charts={name: picture(figure) for name, figure in drawn.items()},
    )
    return Section("performance", findings, html, list(verdicts(findings, scored)))


def _groups(results: Results, column: str) -> tuple[str, Groups]:
    stored = results.evaluation.groups
    if (found := (names := Names(stored, "--group")).find(column)) is not None:
        return found, stored[found]
    if "test_intervals" not in results.metrics:
        hint = "The release that trained it kept none, so train it again."
    elif not stored:
        hint = (
            "Add the column to the labels file and train again. With "
            f'columns = {{ "{column}" = "ignore" }} the model does not use it.'
        )
    elif len(stored) == MOST_GROUP_COLUMNS:
        hint = f"It keeps {MOST_GROUP_COLUMNS}, ignored columns first: {listing(list(stored))}."
    else:
        hint = names.hint(column)
    raise InputError(
        f"--group: the model has no groups for a column {quote(column)} of the labels file. {hint}"
    )
