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

_BINARY_NOISE = 0.8
_BINARY_FEATURE_SIZE = 0.025, 0.125
_STEPS_BETWEEN_CHECKS, _EARLY_STEPS = 25, 10
_MAX_STEPS_BETWEEN_CHECKS = 150


def mlp_head(inputs: int, outputs: int, hidden: int | None = None) -> nn.Module:
    """Return the default head. A head's factory takes the numbers of inputs and of outputs."""
    return dense_stack(inputs, hidden or (64 if inputs <= 16 else 128), outputs)


def feature_scale(block: Tensor, task: Task) -> Tensor:
    """Return what to divide each column of a party's training rows by, for the head."""
    spread = block.std(0, correction=0) if len(block) else block.new_zeros(block.shape[1])
    size = spread.square().mean().sqrt()
    if size <= 1e-6 * block.abs().mean().nan_to_num():
        return torch.ones_like(spread)
    if task.kind == "binary":
        # Training stretched the informative parties and directions, and standardising would give
        # the head as much of the rest to overfit on.
        return (size / (size / 2).clamp(*_BINARY_FEATURE_SIZE)).expand_as(spread)
    return spread.clamp_min(0.1 * size)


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
    is_noisy = task.kind == "binary" and len(features) > 1
    noise = _BINARY_NOISE * float(features.var(0).mean().sqrt()) if is_noisy else 0.0
    # A regression's tail, or a rare class, is a few rows, which take many passes to fit.
    steps = _STEPS_BETWEEN_CHECKS * {"multiclass": 1, "binary": 2, "regression": 4}[task.kind]
    with seeded(draw_seed(generator), features.device):
        for check in range(checks):
            set_learning_rate(optimizer, 1 - check / checks)
            batches = draw_batches(len(features), size, generator, at_least=steps)
            batches = batches[:_MAX_STEPS_BETWEEN_CHECKS]
            # Where the signal is weak, a regression is at its best after a few steps.
            stride = _EARLY_STEPS if task.is_regression and not check else len(batches)
            for start in range(0, len(batches), max(1, stride)):
                step_head(head, optimizer, task, train, batches[start : start + stride], noise)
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
    noise: float = 0.0,
) -> None:
    """Take one optimiser step per batch of ``(features, targets)``.

    `noise` is the deviation of Gaussian noise to add to the features.
    """
    features, targets = train
    for batch in batches:
        inputs = features[batch]
        if noise:
            inputs = inputs + noise * torch.randn_like(inputs)
        optimizer.zero_grad()
        task.losses(forward_training(head, inputs), targets[batch]).mean().backward()
        optimizer.step()


def draw_seed(generator: torch.Generator) -> int:
    """Return a seed for the global stream, drawn from `generator`."""
    return int(torch.randint(2**31, (), generator=generator))
