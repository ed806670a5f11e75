"""Small heads that each see some of the columns, fitted together as one wide network.

A head's steps are so small that their overhead is most of the cost, and here they share it.
"""

import torch
from torch import Tensor, nn

from flwr_vfl.heads.head import Examples, input_noise
from flwr_vfl.models.passes import build_optimizer, forward_frozen, set_learning_rate
from flwr_vfl.models.task import Task, weighted_mean

_FEWEST_HIDDEN, _MOST_HIDDEN = 24, 128
_BATCH, _LEARNING_RATE = 256, 0.01
_CHECKS, _STEPS_BETWEEN_CHECKS = 6, 40


class SubsetHeads(nn.Module):
    """For each row of `seen` ``[subsets, columns]``, `refits` heads of one hidden layer.

    The heads of one refit start alike and share a bootstrap resample of the training rows, so
    they differ only in their columns. Every parameter begins with ``[subsets, refits]``.
    """

    def __init__(self, task: Task, seen: Tensor, refits: int, baseline: Tensor) -> None:
        super().__init__()
        self._task, self._seen = task, seen[:, None, None].float()
        self._generator = torch.Generator().manual_seed(0)

        def drawn(rows: int, columns: int, deviation: float) -> Tensor:
            values = torch.randn(refits, rows, columns, generator=self._generator)
            return (deviation * values).repeat(len(seen), 1, 1, 1)

        hidden = min(max(_FEWEST_HIDDEN, 2 * task.outputs), _MOST_HIDDEN)
        self.first = nn.Parameter(drawn(hidden, seen.shape[1], 0.1))
        self.first_bias = nn.Parameter(drawn(hidden, 1, 0.3))
        self.last = nn.Parameter(drawn(task.outputs, hidden, 0.03))
        self.last_bias = nn.Parameter(drawn(task.outputs, 1, 0.0) + baseline[:, None].float())

    def forward(self, features: Tensor) -> Tensor:
        """Return the scores ``[rows, outputs, subsets, refits]``."""
        hidden = ((self.first * self._seen) @ features.T + self.first_bias).relu_()
        return (self.last @ hidden + self.last_bias).permute(3, 2, 0, 1)

    def fit(self, train: Examples, validation: Examples) -> None:
        """Fit every head, and leave each in its best state on `validation`."""
        count, generator = len(train.targets), self._generator
        copies = torch.poisson(torch.ones(count, self.first.shape[1]), generator)
        copies *= 1 if train.weights is None else train.weights[:, None]
        noise = input_noise(self._task, train.features)
        optimizer = build_optimizer(self, "adam", _LEARNING_RATE)
        best = {name: value.clone() for name, value in self.state_dict().items()}
        best_risk = torch.full(self.first.shape[:2], torch.inf)
        for check in range(_CHECKS):
            set_learning_rate(optimizer, 1 - check / _CHECKS)
            for batch in torch.randint(count, (_STEPS_BETWEEN_CHECKS, _BATCH), generator=generator):
                inputs = train.features[batch]
                inputs += noise * torch.randn(inputs.shape, generator=generator)
                optimizer.zero_grad()
                losses = self._losses(self(inputs), train.targets[batch])
                (losses * copies[batch, None]).mean(0).sum().backward()
                optimizer.step()
            losses = self._losses(forward_frozen(self, validation.features), validation.targets)
            risk = weighted_mean(losses.flatten(1), validation.weights).view_as(best_risk)
            # Without validation rows the risk is NaN, and the last state is kept.
            better = ~(risk >= best_risk)
            best_risk = risk.where(better, best_risk)
            for name, value in self.state_dict().items():
                best[name][better] = value[better]
        self.load_state_dict(best)

    def _losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Return each head's loss on each row, ``[rows, subsets, refits]``."""
        if self._task.is_regression:
            return self._task.losses(scores, targets[:, :, None, None].to(scores))
        return self._task.losses(scores, targets[:, None, None].expand(-1, *scores.shape[2:]))
