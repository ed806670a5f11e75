"""Made-up embeddings, complete contexts, and a list of hooks run as a model runs it."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from flwr_vfl.hooks.pipeline import Pipeline
from flwr_vfl.hooks.server import Blocks, Hook, HookContext, Phase, join, masked
from flwr_vfl.models.task import Task

_TRAINING_SHARE = 0.7


def planted_embeddings(
    rows: int = 600, parties: Iterable[str] = "abcd", classes: int = 4, seed: int = 0
) -> tuple[Blocks, Tensor]:
    """Return blocks ``[rows, 6]`` that are noisy views of one hidden point a row, and its class.

    The classes take turns. Each `seed` gives other rows of the same federation.
    """
    fixed, draws = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed + 1)
    targets, size = torch.arange(rows) % classes, max(4, classes)
    hidden = 3 * torch.eye(size)[targets] + 0.3 * torch.randn(rows, size, generator=draws)
    blocks = {
        party: hidden @ torch.randn(size, 6, generator=fixed)
        + 0.1 * torch.randn(rows, 6, generator=draws)
        for party in parties
    }
    return blocks, targets


def make_context(
    embeddings: Blocks, phase: Phase = "predict", targets: Tensor | None = None, **fields: Any
) -> HookContext:
    """Return a complete `HookContext` for these rows. `fields` replace any of its defaults.

    Every block is present, and the task follows from `targets`: whole numbers ``[rows]`` are
    classes, and floats ``[rows, outputs]`` are values. In the ``"fit"`` phase the last 30% of the
    rows are validation rows.
    """
    joined = join(embeddings)
    rows = torch.arange(len(joined), device=joined.device)
    defaults: dict[str, Any] = {
        "mask": joined.new_ones(len(rows), len(embeddings), dtype=torch.bool),
        "generator": torch.Generator().manual_seed(0),
        "received": embeddings,
    }
    if targets is not None:
        defaults |= {"targets": targets, "rows": rows, "task": _task_of(targets)}
    if phase == "fit":
        defaults["is_validation"] = rows >= _TRAINING_SHARE * len(rows)
    return HookContext(phase, list(embeddings), **defaults | fields)


def fit_hooks(
    hooks: Sequence[Hook], embeddings: Blocks, targets: Tensor, **fields: Any
) -> HookContext:
    """Fit `hooks` in order, calibrate them beside a perfect head, and return the fit's context.

    `fields` are as for `make_context`.
    """
    context = make_context(embeddings, "fit", targets, **fields)
    pipeline, rows, task = Pipeline(hooks), context.is_validation, context.task
    pipeline.before_head(pipeline.on_embeddings(masked(embeddings, context.mask), context), context)
    held_out, targets = {party: block[rows] for party, block in embeddings.items()}, targets[rows]
    scores = targets if task.is_regression else 4 * torch.eye(task.outputs)[targets.cpu()]
    shared = {name: getattr(context, name) for name in ("task", "trusted", "notes", "findings")}
    shared |= {"phase": "calibrate", "targets": targets, "mask": context.received_mask[rows]}
    run_hooks(hooks, held_out, scores.to(join(held_out)), **shared)
    return context


def run_hooks(
    hooks: Sequence[Hook], embeddings: Blocks, scores: Tensor | None = None, **fields: Any
) -> tuple[Blocks, Tensor | None, HookContext]:
    """Predict through `hooks`. Return the head's features, the final scores and the context.

    `scores` ``[rows, outputs]`` stand for the head's. `fields` are as for `make_context`.
    """
    if scores is not None and "task" not in fields:
        kind: Any = {1: "regression", 2: "binary"}.get(scores.shape[1], "multiclass")
        fields["task"] = Task(kind, scores.shape[1])
    context, pipeline = make_context(embeddings, **fields), Pipeline(hooks)
    with torch.no_grad():
        arrived = pipeline.on_embeddings(masked(embeddings, context.mask), context)
        features = pipeline.before_head(arrived, context)
        return features, None if scores is None else pipeline.after_head(scores, context), context


def _task_of(targets: Tensor) -> Task:
    if targets.is_floating_point():
        return Task("regression", targets.shape[1])
    classes = max(2, int(targets.max()) + 1)
    return Task("binary" if classes == 2 else "multiclass", classes)
