"""Score a stored model on labelled rows that it did not learn from, alone or against another."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from flwr_vfl.data.labels.reading import Labels
from flwr_vfl.data.table import Table
from flwr_vfl.errors import InputError
from flwr_vfl.evaluation.bootstrap import Bootstrap, interval
from flwr_vfl.evaluation.learnt_rows import learnt_rows
from flwr_vfl.evaluation.new_labels import read_for
from flwr_vfl.evaluation.statistics import STATISTIC_NAMES, Scored, figure
from flwr_vfl.models.task import HEADLINES, Task
from flwr_vfl.prediction.predictor import GridPredictor

# The prediction keys of a candidate. Scores without a party that failed would be another model's.
EVERY_PARTY = {"continue_without": False, "optional": ()}

_LEFT_OUT = {
    "learnt": "that trained or tuned a model",
    "unanswered": "that nobody holds",
    "unlabelled": "without a label",
}


@dataclass
class Candidate:
    """A model to evaluate.

    Attributes
    ----------
    store : Path
        The label holder's store that has the model.
    trained_on : sequence
        Labels that it may have been trained on, for a model without row tags.
    """

    predictor: GridPredictor
    store: Path
    trained_on: Sequence[object] = ()

    def predict(self, rows: Table) -> pd.DataFrame:
        """Return the model's predictions, which need any features of the label holder's own."""
        return self.predictor.score(rows, needs_own_features=True).logged()


def compare(source: object, model: Candidate, against: Candidate | None = None) -> dict[str, Any]:
    """Return the statistics of `model` on the labels in `source`, and its lead over `against`.

    Both are scored on the same rows, and the parties are asked about no others.
    """
    candidates = [model, against] if against else [model]
    read = [read_for(candidate.predictor.model, source) for candidate in candidates]
    if _truth(read[0]) != _truth(read[-1]):
        raise InputError(
            f"{read[0].name}: the two models differ in their target, its classes or the positive "
            "one, so their scores cannot be compared. Evaluate each alone."
        )
    # Each model's own settings sort the rows, and the file's order is common to both.
    orders, labels = [np.argsort(own.table.lines) for own in read], read[0]
    unseen = np.ones(len(labels), bool)
    for candidate, own, order in zip(candidates, read, orders, strict=True):
        name, options = candidate.predictor.options.model, candidate.predictor.model.settings
        earlier = [*candidate.trained_on, source]
        unseen &= ~learnt_rows(candidate.store, name, options, own, earlier)[order]
    if not unseen.any():
        raise InputError(f"{labels.name}: every row trained or tuned a model. Give newer rows.")
    frames = [
        candidate.predict(own.table.take(order[unseen]))
        for candidate, own, order in zip(candidates, read, orders, strict=True)
    ]
    answered = np.logical_and.reduce([frame["prediction"].notna() for frame in frames])
    rows = orders[0][unseen][answered]
    if not (len(rows) and (labels.weights is None or labels.weights[rows].any())):
        raise InputError(f"{labels.name}: no party holds any of the rows to score. Check the ids.")
    frames = [frame[answered] for frame in frames]
    scored = [
        _scored(candidate.predictor.model.task, frame, labels, rows)
        for candidate, frame in zip(candidates, frames, strict=True)
    ]
    return {
        "rows": len(rows),
        "left_out": {
            "learnt": int((~unseen).sum()),
            "unanswered": int((~answered).sum()),
            "unlabelled": labels.unlabelled,
        },
        "task": labels.target.kind,
        "models": [candidate.predictor.model.manifest.model for candidate in candidates],
        "missing": [_missing(frame) for frame in frames],
        **_statistics(*scored),
    }


def _truth(labels: Labels) -> tuple[object, ...]:
    """Return what two models' readings of one file must share, for their scores to be compared."""
    order = np.argsort(labels.table.lines)
    rows = labels.table.lines[order].tobytes(), labels.values[order].tobytes()
    return labels.target.kind, len(labels.target.classes), *rows


def _scored(task: Task, frame: pd.DataFrame, labels: Labels, rows: np.ndarray) -> Scored:
    """Return the predictions in `frame` with the true targets of `rows`."""
    target = labels.target
    if task.is_regression:
        several = [f"prediction_{name}" for name in target.columns]
        scores = frame[several if len(several) > 1 else ["prediction"]].to_numpy(float)
    else:
        if task.kind == "binary":
            chances = np.column_stack([1 - frame["probability"], frame["probability"]])
        else:
            chances = frame[[f"probability_{name}" for name in target.classes]].to_numpy(float)
        scores = np.log(np.maximum(chances, np.finfo(float).tiny))
    weights = None if labels.weights is None else torch.tensor(labels.weights[rows])
    return Scored(task, torch.tensor(scores), torch.tensor(labels.values[rows]), weights)


def _statistics(model: Scored, against: Scored | None = None) -> dict[str, Any]:
    bootstrap, scores = Bootstrap(model.task, model.targets), model.statistics()
    found = {"scores": scores, "intervals": bootstrap.intervals(model, scores)}
    if against is None:
        return found
    others = against.statistics()
    difference = {name: value - others[name] for name, value in scores.items()}
    # The same resamples for both, so that what makes a row hard for either cancels.
    moved, other_moved = bootstrap.deviations(model), bootstrap.deviations(against)
    paired = {n: interval(value, moved[n] - other_moved[n]) for n, value in difference.items()}
    return found | {
        "against": others,
        "difference": difference,
        "difference_intervals": {name: ends for name, ends in paired.items() if ends},
    }


def _missing(frame: pd.DataFrame) -> dict[str, int]:
    return dict(Counter(name for cell in frame["missing"] for name in cell.split("|") if name))


def describe(result: Mapping[str, Any], titles: Sequence[str]) -> list[str]:
    """Return a few sentences on what `compare` returned. `titles` name its models."""
    left_out = [f"{n:,} {_LEFT_OUT[why]}" for why, n in result["left_out"].items() if n]
    lines = [f"Scored {result['rows']:,} rows."]
    lines[0] += f" Left out {', '.join(left_out)}." if left_out else ""
    for title, missing in zip(titles, result["missing"], strict=True):
        if missing:
            counts = ", ".join(f"{name} on {count:,} rows" for name, count in missing.items())
            lines.append(f"{title} lacked {counts}.")
    key, name = HEADLINES[result["task"]], STATISTIC_NAMES[HEADLINES[result["task"]]]
    if key not in result["scores"]:
        return [*lines, f"These rows are too few or too alike to define the {name}."]
    line = f"{name}: {figure(result['scores'][key])} for {titles[0]}"
    if "against" not in result:
        return [*lines, f"{line}."]
    line += f", and {figure(result['against'][key])} for {titles[1]}."
    low, high = result["difference_intervals"].get(key, (0, 0))
    verdict = f"{titles[0] if low > 0 else titles[1]} is" if low > 0 or high < 0 else "neither is"
    return [*lines, f"{line} At 95% confidence, {verdict} shown to be better."]
