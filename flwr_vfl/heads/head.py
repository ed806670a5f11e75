"""Heads, and fitting one on embeddings that no longer change."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from flwr_vfl.models.bottoms import dense_stack
from flwr_vfl.models.passes import (
    batch_size_for,
    build_optimizer,
    draw_batches,
    forward_frozen,
    forward_training,
    set_learning_rate,
)
from flwr_vfl.models.task import Task, rows_of
from flwr_vfl.randomness import seeded

_BINARY_NOISE = 0.8
_FEW_WEIGHTS = 250
_BINARY_FEATURE_SIZE = 0.025, 0.125
_STEPS_BETWEEN_CHECKS, _EARLY_STEPS = 25, 10
_MAX_STEPS_BETWEEN_CHECKS, _SCORE_STEPS = 150, 4
# In standard deviations of the target.
_FAR_TAIL = 4
# Of an equal share of the rows.
_RARE, _MOST_EMPHASIS = 0.25, 30


class Head(nn.Module):
    """Base class of a head that is told the blocks' widths and which of them are present.

    Override ``forward(features, mask)``. It gets the blocks side by side, ``[rows, sum of
    widths]``, and the mask ``[rows, parties]``, and returns scores ``[rows, outputs]``.

    Parameters
    ----------
    widths : mapping
        Each party's width, in the order of the blocks.
    outputs : int
        One per class, two for a binary task, or one per regression target.
    """

    def __init__(self, widths: Mapping[str, int], outputs: int) -> None:
        super().__init__()
        self.widths, self.outputs = dict(widths), outputs


class Examples(NamedTuple):
    """Rows for a head: features ``[n, D]``, targets, and for a `Head` the mask ``[n, M]``.

    Any sample `weights` are ``[n]``, with a mean near 1.
    """

    features: Tensor
    targets: Tensor
    mask: Tensor | None = None
    weights: Tensor | None = None

    def take(self, rows: Tensor) -> "Examples":
        """Return some of the rows."""
        mask, weights = rows_of(self.mask, rows), rows_of(self.weights, rows)
        if rows.dtype == torch.bool:
            features = self.features[rows]
        else:
            # Several times faster than indexing, and a head's fit does this for every batch.
            features = self.features.index_select(0, rows.to(self.features.device))
        return Examples(features, self.targets[rows], mask, weights)


def head_inputs(head: nn.Module, features: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
    """Return the arguments of `head`. Only a `Head` takes the mask."""
    return (features, mask) if isinstance(head, Head) and mask is not None else (features,)


def measure_risk(head: nn.Module, task: Task, rows: Examples) -> float:
    """Return the figure that early stopping minimises."""
    scores = forward_frozen(head, *head_inputs(head, rows.features, rows.mask))
    return task.risk(scores, rows.targets, rows.weights)


def mlp_head(inputs: int, outputs: int, hidden: int | None = None) -> nn.Module:
    """Return the default head. A head's factory takes the numbers of inputs and of outputs."""
    return dense_stack(inputs, hidden or (64 if inputs <= 16 else 128), outputs)


def feature_scale(block: Tensor, task: Task) -> Tensor:
    """Return what to divide each column of a party's training rows by, for the head."""
    spread = block.std(0, correction=0) if len(block) else block.new_zeros(block.shape[1])
    size = spread.square().mean().sqrt()
    if size <= 1e-6 * block.abs().mean().nan_to_num():
        return torch.ones_like(spread)
    if task.kind == "binary" and not task.from_scores:
        # Training stretched the informative parties and directions, and standardising would give
        # the head as much of the rest to overfit on.
        return (size / (size / 2).clamp(*_BINARY_FEATURE_SIZE)).expand_as(spread)
    return spread.clamp_min(0.1 * size)


def input_noise(task: Task, features: Tensor) -> float:
    """Return the deviation of the noise to add to a head's training rows."""
    # Two classes need one direction of each embedding. A head would memorise the others.
    is_noisy = task.kind == "binary" and not task.from_scores and len(features) > 1
    return _BINARY_NOISE * float(features.var(0).mean().sqrt()) if is_noisy else 0.0


def fit_head(
    head: nn.Module,
    task: Task,
    train: Examples | tuple[Tensor, Tensor],
    validation: Examples | tuple[Tensor, Tensor],
    generator: torch.Generator,
    *,
    checks: int = 12,
) -> None:
    """Fit `head` on ``(features, targets)``, and leave it in its best state on `validation`."""
    train, validation = Examples(*train), Examples(*validation)
    features = train.features
    # Adam moves every weight by about its rate. A head on a few scores has to move each one far.
    weights = max(1, sum(parameter.numel() for parameter in head.parameters()))
    boost = max(1, (_FEW_WEIGHTS / weights) ** 0.5) if task.from_scores else 1
    optimizer = build_optimizer(head, "adam", 3e-3 * boost)
    best_loss, best_state = torch.inf, None
    size = batch_size_for(len(features))
    noise = input_noise(task, features)
    # A regression's tail, or a rare class, is a few rows, which take many passes to fit.
    steps = _STEPS_BETWEEN_CHECKS * {"multiclass": 1, "binary": 2, "regression": 4}[task.kind]
    steps = max(steps, _SCORE_STEPS * _STEPS_BETWEEN_CHECKS) if task.from_scores else steps
    if task.kind == "multiclass" and (emphasis := _emphasis(task, train)):
        task, steps = replace(task, emphasis=emphasis), 2 * steps
    tail = _beyond(validation, train) if task.is_regression else None
    with seeded(draw_seed(generator), features.device):
        for check in range(checks):
            set_learning_rate(optimizer, 1 - check / checks)
            batches = draw_batches(len(features), size, generator, at_least=steps)
            batches = batches[:_MAX_STEPS_BETWEEN_CHECKS]
            # Where the signal is weak, a regression is at its best after a few steps.
            stride = _EARLY_STEPS if task.is_regression and not check else len(batches)
            for start in range(0, len(batches), max(1, stride)):
                step_head(head, optimizer, task, train, batches[start : start + stride], noise)
                if len(validation.features):
                    loss = measure_risk(head, task, validation)
                    if tail is not None and (count := len(tail.features)):
                        loss += measure_risk(head, task, tail) * count / len(features)
                    if loss < best_loss:
                        best_loss, best_state = loss, copy.deepcopy(head.state_dict())
    if best_state is not None:
        head.load_state_dict(best_state)
    head.eval()


def _emphasis(task: Task, train: Examples) -> tuple[float, ...]:
    """Return how many times to count each class so that none is rare, or nothing if none is.

    Otherwise the common classes are fitted, and stop the fit, long before a rare one is.
    """
    factors = _RARE / (task.outputs * task.baseline(train.targets, train.weights).exp())
    return tuple(factors.clamp(1, _MOST_EMPHASIS).tolist()) if factors.max() > 1 else ()


def _beyond(validation: Examples, train: Examples) -> Examples:
    """Return the training rows in a far tail that the validation targets do not reach.

    The validation rows cannot tell whether those were learnt, and would stop a fit before they are.
    """
    if not len(validation.targets):
        return validation
    low, high = validation.targets.aminmax(dim=0)
    targets = train.targets
    is_far = (targets - targets.mean(0)).abs() > _FAR_TAIL * targets.std(0, correction=0)
    return train.take((is_far & ((targets < low) | (targets > high))).any(1))


def step_head(
    head: nn.Module,
    optimizer: torch.optim.Optimizer,
    task: Task,
    train: Examples,
    batches: list[Tensor],
    noise: float = 0.0,
) -> None:
    """Take one optimiser step per batch.

    `noise` is the deviation of Gaussian noise to add to the features.
    """
    for batch in batches:
        inputs, targets, mask, weights = train.take(batch)
        if noise:
            inputs = inputs + noise * torch.randn_like(inputs)
        optimizer.zero_grad()
        scores = forward_training(head, *head_inputs(head, inputs, mask))
        task.losses(scores, targets, weights).mean().backward()
        optimizer.step()


def draw_seed(generator: torch.Generator) -> int:
    """Return a seed for the global stream, drawn from `generator`."""
    return int(torch.randint(2**31, (), generator=generator))
