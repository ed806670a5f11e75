"""Score a finished model on the test rows: as a whole, by party, and by who was present."""

from typing import Any

import torch
from torch import Tensor

from flwr_vfl.data.labels.splitting import TEST, TRAIN, VALIDATION
from flwr_vfl.evaluation.bootstrap import Bootstrap
from flwr_vfl.evaluation.diagnostics import warnings_about
from flwr_vfl.evaluation.held_out import Evaluation
from flwr_vfl.heads.head import Examples, draw_seed, feature_scale, fit_head, mlp_head
from flwr_vfl.models.passes import forward_frozen
from flwr_vfl.models.task import Task, rows_of, weighted_mean
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.model import ServerModel
from flwr_vfl.randomness import derive_generator, seeded

_MOST_PATTERNS = 32
_MOST_SOLO_ROWS = 20_000
_LITTLE = 0.25


def score_model(
    model: ServerModel, data: Embedded, key: bytes
) -> tuple[dict[str, Any], list[str], Evaluation]:
    """Return the metrics that come from scoring held-out rows, any warnings, and the scores."""
    test, task, names = data.part(TEST), model.task, model.manifest.parties
    evaluation = Evaluation.of(model, data.part(VALIDATION))
    metrics: dict[str, Any] = {"validation": evaluation.scored.statistics()}
    if not len(test):
        empty: dict[str, Any] = {"test": {}, "test_intervals": {}, "parties": {}, "by_presence": []}
        return metrics | empty, [], evaluation
    outcome = model.predict(test.blocks, test.mask)
    evaluation = Evaluation.of(model, test, outcome.scores)
    statistics = evaluation.scored.statistics()
    suspected = outcome.suspects.sum(0) / test.mask.sum(0).clamp_min(1)
    alone = {name: scores_alone(data, name, task, key) for name in names}
    metrics |= {
        "test": statistics,
        "test_intervals": Bootstrap(task, test.targets).intervals(evaluation.scored, statistics),
        "parties": {
            name: {
                "alone": task.measure(alone[name], test.targets[held], rows_of(test.weights, held)),
                "suspected": float(rate),
            }
            for name, rate, held in zip(names, suspected, test.mask.T, strict=True)
        },
        "by_presence": _by_presence(model, test, outcome.scores),
    }
    if task.kind == "multiclass":
        metrics["by_class"] = evaluation.scored.by_class(model.manifest.target["classes"])
    if any(hook.corrects for hook in model.pipeline.hooks):
        uncorrected = model.predict(test.blocks, test.mask, correct=False).scores
        metrics["test_uncorrected"] = Evaluation.of(model, test, uncorrected).scored.statistics()
    tried, strict = (test, None) if task.is_regression else model.certify_cheaply(test)
    if strict and (proven := strict.proven(task, tried.targets)) is not None:
        by_class = [
            weighted_mean(proven[rows], rows_of(tried.weights, rows))
            for rows in tried.targets == tried.targets.unique()[:, None]
        ]
        metrics["certified"] = {
            "rows": len(tried),
            "accuracy": float(weighted_mean(proven, tried.weights)),
            "balanced_accuracy": float(torch.stack(by_class).mean()),
            "test": task.measure(strict.scores, tried.targets, tried.weights),
        }
    warnings = [*warnings_about(model, test, outcome, alone), *_certificate_note(metrics, model)]
    return metrics, warnings, evaluation


def _certificate_note(metrics: dict[str, Any], model: ServerModel) -> list[str]:
    """Return a plain warning if certificates, though possible, are worth little on this data."""
    certified = metrics.get("certified", {}).get("balanced_accuracy")
    chance = 1 / model.task.outputs
    is_possible = certified or (certified == 0 and model.manifest.levels)
    if not is_possible or (certified - chance) / (1 - chance) >= _LITTLE:
        return []
    cause = "The parties' data overlap too little for certificates to be worth much"
    if model.has_points or model.manifest.levels:
        cause = "Certified classes are worth little here, so use the columns 'low' and 'high'"
    return [
        f"{cause}: averaged over the classes, {certified:.0%} of test rows are right and "
        f"certified, where always guessing one class gets {chance:.0%}."
    ]


def scores_alone(data: Embedded, party: str, task: Task, key: bytes) -> Tensor:
    """Return the scores that a head on one party's embeddings alone gives its test rows."""
    own = data.mask[:, list(data.blocks).index(party)]
    generator = derive_generator(key, "alone", party)
    parts = []
    for part in (TRAIN, VALIDATION, TEST):
        rows = (own & (data.split == part)).nonzero()[:, 0]
        if part != TEST:
            rows = rows[torch.randperm(len(rows), generator=generator)[:_MOST_SOLO_ROWS]]
        parts.append(Examples(data.blocks[party], data.targets, None, data.weights).take(rows))
    block = parts[0][0]
    if not len(block):
        return task.baseline(data.part(TRAIN).targets).to(block).expand(len(parts[2][0]), -1)
    centre, scale = block.mean(0), feature_scale(block, task)
    train, validation, test = (p._replace(features=(p.features - centre) / scale) for p in parts)
    with seeded(draw_seed(generator)):
        head = mlp_head(block.shape[1], task.outputs).to(block)
    fit_head(head, task, train, validation, generator, checks=5)
    return forward_frozen(head, test[0])


def _by_presence(model: ServerModel, test: Embedded, scores: Tensor) -> list[dict[str, Any]]:
    patterns, which, counts = test.mask.unique(dim=0, return_inverse=True, return_counts=True)
    return [
        {
            "present": [p for p, on in zip(test.blocks, patterns[index], strict=True) if on],
            "rows": int(counts[index]),
            **model.task.measure(
                scores[which == index],
                test.targets[which == index],
                rows_of(test.weights, which == index),
            ),
        }
        for index in counts.argsort(descending=True, stable=True)[:_MOST_PATTERNS]
    ]
