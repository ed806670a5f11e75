"""Forward passes, batches and optimiser state, shared by bottoms and heads."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from flwr_vfl.errors import InputError
from flwr_vfl.models.adam import LeanAdam
from flwr_vfl.store.storage import nest, unnest

_MOST_PASSES = 12


def forward_training(module: nn.Module, inputs: Tensor, *more: Tensor) -> Tensor:
    """Run a training pass. One row has no batch statistics, so it uses the running ones."""
    if not module.training:
        module.train()
    norms = [m for m in module.modules() if isinstance(m, _BatchNorm)] if len(inputs) == 1 else []
    for norm in norms:
        norm.eval()
    outputs: Tensor = module(inputs, *more)
    for norm in norms:
        norm.train()
    return outputs


@torch.no_grad()
def forward_frozen(module: nn.Module, inputs: Tensor, *more: Tensor) -> Tensor:
    """Run an evaluation pass over any number of rows, a few at a time."""
    module.eval()
    rows = max(64, min(4096, 2**19 // max(1, math.prod(inputs.shape[1:]))))
    chunks = zip(*(part.split(rows) for part in (inputs, *more)), strict=True)
    return torch.cat([module(*chunk) for chunk in chunks])


def output_width(module: nn.Module, example: Tensor, what: str, *more: Tensor) -> int:
    """Check up front that `module` maps rows like `example` to vectors, and return their width."""
    try:
        outputs = forward_frozen(module, example, *more)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise InputError(
            f"The {what} cannot take rows of shape {tuple(example.shape[1:])}: {error}. Size its "
            "first layer for that shape, or pass a factory, which is told the shape."
        ) from error
    if outputs.ndim != 2 or len(outputs) != len(example):
        raise InputError(
            f"The {what} must give one vector per row, and gives shape {tuple(outputs.shape[1:])}. "
            "End it with nn.Flatten() or a dense layer."
        )
    return outputs.shape[1]


def check_trainable(module: nn.Module, what: str) -> None:
    """Check up front that an optimiser would have something to do."""
    if not any(weight.requires_grad for weight in module.parameters()):
        raise InputError(f"The {what} has no weights to train. End it with an nn.Linear.")


def draw_batches(
    rows: int, size: int, generator: torch.Generator, *, at_least: int = 1
) -> list[Tensor]:
    """Return shuffled batches of row numbers, in whole passes.

    There are enough passes for `at_least` batches, unless so many would memorise a tiny table.
    """
    passes = min(_MOST_PASSES, math.ceil(at_least / max(1, math.ceil(rows / size))))
    orders = (torch.randperm(rows, generator=generator) for _ in range(passes if rows else 0))
    return [batch for order in orders for batch in order.split(size)]


def batch_size_for(rows: int, smallest: int = 256) -> int:
    """Return a batch size that keeps a pass over very many rows to a few hundred steps."""
    return max(smallest, min(2048, rows // 400))


def build_optimizer(module: nn.Module, name: str, learning_rate: float) -> torch.optim.Optimizer:
    """Return plain ``"sgd"`` or ``"adam"`` for `module`."""
    if name == "sgd":
        return torch.optim.SGD(module.parameters(), learning_rate)
    return LeanAdam(module.parameters(), learning_rate)


def set_learning_rate(optimizer: torch.optim.Optimizer, share: float) -> None:
    """Set the learning rate to `share` of the one the optimiser was built with."""
    for group in optimizer.param_groups:
        group["lr"] = optimizer.defaults["lr"] * share


def training_state(module: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Return a copy of the weights and the optimiser's moments as one flat mapping."""
    moments = {
        f"{index}/{name}": value
        for index, entry in optimizer.state_dict()["state"].items()
        for name, value in entry.items()
        if isinstance(value, Tensor)
    }
    state = nest("weights", module.state_dict()) | nest("optimizer", moments)
    return {key: value.clone() for key, value in state.items()}


def load_training_state(
    module: nn.Module, optimizer: torch.optim.Optimizer, state: Mapping[str, Tensor]
) -> None:
    """Restore what `training_state` returned."""
    module.load_state_dict(unnest("weights", state))
    moments: dict[int, dict[str, Tensor]] = {}
    for key, value in unnest("optimizer", state).items():
        index, name = key.split("/")
        moments.setdefault(int(index), {})[name] = value.clone()
    optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
