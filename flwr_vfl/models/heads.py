"""Heads, and fitting one on embeddings that no longer change."""

import copy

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
from flwr_vfl.models.task import Task
from flwr_vfl.randomness import seeded

_BINARY_DROPOUT = 0.3
_STEPS_BETWEEN_CHECKS = 25
_MAX_STEPS_BETWEEN_CHECKS = 150


def mlp_head(inputs: int, outputs: int, hidden: int | None = None) -> nn.Module:
    """Return the default head. A head's factory takes the numbers of inputs and of outputs."""
    return dense_stack(inputs, hidden or (64 if inputs <= 16 else 128), outputs)


def fit_head(
    head: nn.Module,
    task: Task,
    train: tuple[Tensor, Tensor],
    validation: tuple[Tensor, Tensor],
    generator: torch.Generator,
    *,
    checks: int = 12,
) -> None:
    """Fit `head` on ``(features, targets)``, and leave it in its best state on `validation`."""
    features = train[0]
    optimizer = build_optimizer(head, "adam", 3e-3)
    best_loss, best_state = torch.inf, None
    size = batch_size_for(len(features))
    # Two classes need one direction of each embedding. A head would memorise the others.
    dropout = _BINARY_DROPOUT if task.kind == "binary" else 0.0
    with seeded(draw_seed(generator), features.device):
        for check in range(checks):
            set_learning_rate(optimizer, 1 - check / checks)
            batches = draw_batches(len(features), size, generator, at_least=_STEPS_BETWEEN_CHECKS)
            step_head(head, optimizer, task, train, batches[:_MAX_STEPS_BETWEEN_CHECKS], dropout)
            if len(validation[0]):
                loss = task.risk(forward_frozen(head, validation[0]), validation[1])
                if loss < best_loss:
                    best_loss, best_state = loss, copy.deepcopy(head.state_dict())
    if best_state is not None:
        head.load_state_dict(best_state)
    head.eval()


def step_head(
    head: nn.Module,
    optimizer: torch.optim.Optimizer,
    task: Task,
    train: tuple[Tensor, Tensor],
    batches: list[Tensor],
    dropout: float = 0.0,
) -> None:
    """Take one optimiser step per batch of ``(features, targets)``.

    `dropout` is the share of the features to replace by their mean.
    """
    features, targets = train
    centre = features.mean(0) if dropout else None
    for batch in batches:
        inputs = features[batch]
        if centre is not None:
            inputs = centre + nn.functional.dropout(inputs - centre, dropout)
        optimizer.zero_grad()
        task.losses(forward_training(head, inputs), targets[batch]).mean().backward()
        optimizer.step()


def draw_seed(generator: torch.Generator) -> int:
    """Return a seed for the global stream, drawn from `generator`."""
    return int(torch.randint(2**31, (), generator=generator))
