"""A torch bottom as an estimator, for the one-shot schedule."""

import copy
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from flwr_vfl.learners.estimator import Estimator, Floats, Problem
from flwr_vfl.models.passes import (
    batch_size_for,
    draw_batches,
    forward_frozen,
    forward_training,
    output_width,
)
from flwr_vfl.randomness import seeded

_MOST_CHECKS, _PATIENCE, _STEPS_BETWEEN_CHECKS = 60, 5, 20


class Network(Estimator):
    """A copy of `bottom`, and a dense layer from its embeddings to the scores."""

    def __init__(
        self,
        bottom: nn.Module,
        example: Tensor,
        outputs: int,
        build_optimizer: Callable[[nn.Module], torch.optim.Optimizer],
    ) -> None:
        with seeded(0):
            scores = nn.Linear(output_width(bottom, example, "bottom"), outputs).to(example)
        self._module = nn.Sequential(copy.deepcopy(bottom), scores)
        self._example, self._build_optimizer = example, build_optimizer

    def fit(self, train: Problem, held_out: Problem) -> None:
        """Train until the loss of `held_out` stops falling, and keep the best weights."""
        module, optimizer = self._module, self._build_optimizer(self._module)
        order, rows = torch.Generator().manual_seed(train.seed), len(train.inputs)
        best, lowest, stale = self.state_dict(), torch.inf, 0
        with seeded(train.seed, self._example.device):
            for _ in range(_MOST_CHECKS):
                size = batch_size_for(rows)
                for batch in draw_batches(rows, size, order, at_least=_STEPS_BETWEEN_CHECKS):
                    optimizer.zero_grad()
                    self._loss(train.take(batch.numpy()), forward_training).backward()
                    optimizer.step()
                loss, stale = float(self._loss(held_out, forward_frozen)), stale + 1
                if loss < lowest:
                    best, lowest, stale = self.state_dict(), loss, 0
                if stale >= _PATIENCE:
                    break
        module.load_state_dict(best)

    def predict(self, inputs: Floats) -> Floats:
        """Return the scores ``[rows, outputs]``."""
        return forward_frozen(self._module, self._tensor(inputs)).cpu().numpy()

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of the weights."""
        return copy.deepcopy(self._module.state_dict())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""
        self._module.load_state_dict(state)

    def _loss(self, rows: Problem, forward: Callable[[nn.Module, Tensor], Tensor]) -> Tensor:
        scores = forward(self._module, self._tensor(rows.inputs)) + self._tensor(rows.offset)
        targets, losses = self._tensor(rows.targets), nn.functional
        if rows.loss == "softmax":
            each = losses.cross_entropy(scores, targets, reduction="none")
        elif rows.loss == "logistic":
            each = losses.binary_cross_entropy_with_logits(scores, targets, reduction="none")[:, 0]
        else:
            each = (scores - targets).square().mean(1)
        return (each * self._tensor(rows.weights)).mean()

    def _tensor(self, values: Floats) -> Tensor:
        return torch.from_numpy(values).to(self._example)
