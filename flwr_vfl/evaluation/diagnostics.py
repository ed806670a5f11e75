"""Say in plain words what a training's figures mean: who can be checked, and what looks wrong."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flwr_vfl.data.names import quote
from flwr_vfl.evaluation.statistics import Scored
from flwr_vfl.hooks.server import HookContext
from flwr_vfl.models.task import METRIC_NAMES, Task, encode_targets, rows_of, score_count
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.model import Outcome, ServerModel

_JACKKNIFE_GROUPS = 20
_MOST_ROWS = 50_000
_CLEAR_GAP, _CHANCE = 0.01, 0.005
_FEWEST_SUSPECT_ROWS = 5
_SUSPECT_SHARE, _SUSPECT_RATIO = 0.1, 4
_TAILS = ("the lowest 2% of the target", "the middle of the target", "the highest 2% of the target")


def describe_checks(party: str, context: HookContext, has_levels: bool) -> dict[str, Any]:
    """Return whether the others can check `party`, and a sentence on it, after the fit."""
    if party in context.trusted:
        return {"checkable": False, "check": "It is trusted, so nothing checks it."}
    if "not_checked" not in context.findings:
        return {}
    reason = context.findings["not_checked"].get(party)
    is_overruled = party not in context.findings.get("not_overruled", [party])
    if reason is None:
        sentence = "The others can check it, and an embedding that they contradict is dropped."
    else:
        lie = "is none of its levels" if has_levels else "lies far outside its training range"
        sentence = f"The others cannot check it: {reason}. What it sends is dropped if it {lie}."
    overruling = " Where the others agree against it, they overrule it." if is_overruled else ""
    return {"checkable": reason is None, "check": sentence + overruling}


def checks_in_words(metrics: Mapping[str, Any]) -> list[str]:
    """Return each sentence of `describe_checks` once, after the parties that it holds for."""
    parties = defaultdict(list)
    for name, party in metrics["parties"].items():
        if "check" in party:
            parties[party["check"]].append(name)
    return [
        f"{'Each of ' * (len(names) > 1)}{', '.join(names)}: {sentence}"
        for sentence, names in parties.items()
    ]


def warnings_about(
    model: ServerModel, test: Embedded, outcome: Outcome, alone: Mapping[str, Tensor]
) -> Iterator[str]:
    """Yield warnings from the test rows. `alone` has each party's own scores of those it holds."""
    task, targets = model.task, test.targets
    guessed = model.tensors["baseline"].expand_as(outcome.scores)
    metric, score, guess, error = _compare(task, outcome.scores, guessed, targets, test.weights)
    figures = f"{metric} {score:.3f}, where a constant answer gets {guess:.3f}"
    if score - guess <= 2 * error and not ranks_rows(Scored(task, outcome.scores, targets)):
        yield (
            f"Warning: the model is no better than guessing, as far as the test rows can tell: "
            f"{figures}. Check the target and that equal ids mean the same row on every side, or "
            "add rows or columns."
        )
    elif task.is_regression and score <= guess:
        yield (
            f"Warning: the model ranks the test rows, but its values are far off: {figures}. A few "
            "extreme rows can do that. Look at those, or add rows."
        )
    for party, held in zip(alone, test.mask.T, strict=True):
        metric, own, score, error = _compare(
            task, alone[party], outcome.scores[held], targets[held], rows_of(test.weights, held)
        )
        if len(alone) > 1 and own - score > max(_CLEAR_GAP, 2 * error):
            yield (
                f"Warning: all parties together score below '{party}' alone: {metric} {score:.3f} "
                f"against {own:.3f} on the test rows that it holds. Try without the weakest "
                "parties, and compare with another defence."
            )
    classes = [f"the class {quote(name)}" for name in model.manifest.target["classes"]]
    yield from _gathered_suspects(test, outcome, task.strata(targets), classes or list(_TAILS))


def ranks_rows(rows: Scored) -> bool:
    """Tell whether the scores of some class or target follow it in rank, beyond chance.

    A heavy tail makes R² uncertain, and a dominant class hides all that accuracy could show.
    """
    from scipy.stats import norm, rankdata

    task, step = rows.task, 1 + len(rows) // _MOST_ROWS
    scores = rows.scores if task.is_regression else rows.scores.log_softmax(1)
    pair = scores[:, -score_count(task) :], encode_targets(task, rows.targets)
    first, second = (rankdata(part[::step].cpu(), axis=0) for part in pair)
    covariance = ((first - first.mean(0)) * (second - second.mean(0))).sum(0)
    error = first.std(0) * second.std(0) * np.sqrt(len(first))
    return bool((covariance > norm.isf(_CHANCE / len(error)) * error).any())


def _compare(
    task: Task, first: Tensor, second: Tensor, targets: Tensor, weights: Tensor | None
) -> tuple[str, float, float, float]:
    """Return the headline metric, its value for both scores, and their gap's standard error."""
    rows = torch.arange(len(targets))[:: 1 + len(targets) // _MOST_ROWS]

    def both(rows: Tensor) -> list[dict[str, float]]:
        return [
            task.measure(scores[rows], targets[rows], rows_of(weights, rows))
            for scores in (first, second)
        ]

    whole = both(rows)
    if (metric := task.headline(whole[0])) not in whole[0] or len(rows) < _JACKKNIFE_GROUPS:
        return metric, np.nan, np.nan, np.nan
    values, error = [measured[metric] for measured in whole], 0.0
    if values[0] > values[1]:
        groups = torch.arange(len(rows)) % _JACKKNIFE_GROUPS
        pairs = (both(rows[groups != group]) for group in range(_JACKKNIFE_GROUPS))
        differences = [a[metric] - b[metric] for a, b in pairs if metric in a]
        error = float(np.std(differences) * np.sqrt(len(differences) - 1))
    return METRIC_NAMES[metric], values[0], values[1], error


def _gathered_suspects(
    test: Embedded, outcome: Outcome, strata: Tensor, names: list[str]
) -> Iterator[str]:
    for party, named, held in zip(test.blocks, outcome.suspects.T, test.mask.T, strict=True):
        for stratum in strata[named].unique().tolist():
            inside, outside = named[held & (strata == stratum)], named[held & (strata != stratum)]
            share, rest = float(inside.double().mean()), float(outside.double().mean())
            is_many = inside.sum() >= _FEWEST_SUSPECT_ROWS and share >= _SUSPECT_SHARE
            if is_many and share >= _SUSPECT_RATIO * rest:
                yield (
                    f"Warning: suspects gather in {names[stratum]}: '{party}' is named on "
                    f"{share:.0%} of its test rows, and on {rest:.1%} of the rest. Either that "
                    "party lies about them, or the defence takes their signal for a lie. If it is "
                    "honest, list it under 'trusted'."
                )
