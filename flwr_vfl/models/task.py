"""What is predicted: the loss, the decision and the scores of each kind of task."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

HEADLINES = {"binary": "auc", "multiclass": "accuracy", "regression": "r2"}
METRIC_NAMES = {"accuracy": "accuracy", "auc": "AUC", "r2": "R²"}


@dataclass(frozen=True)
class Task:
    """A prediction task. Scores are ``[rows, outputs]``: a logit per class, or a value per target.

    Targets are class numbers ``[rows]``, with 1 the positive class of a binary task, or
    standardised values ``[rows, outputs]``.
    """

    kind: Literal["binary", "multiclass", "regression"]
    outputs: int
    threshold: float = 0.5

    @property
    def is_regression(self) -> bool:
        """Whether the targets are values rather than classes."""
        return self.kind == "regression"

    def headline(self, measured: Container[str]) -> str:
        """Return the metric that sums a model up. Rows of one class have no AUC."""
        return HEADLINES[self.kind] if HEADLINES[self.kind] in measured else "accuracy"

    def losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Return each row's cross-entropy or mean squared error."""
        if self.is_regression:
            return (scores - targets).square().mean(1)
        return nn.functional.cross_entropy(scores, targets, reduction="none")

    def risk(self, scores: Tensor, targets: Tensor) -> float:
        """Return the figure that early stopping minimises.

        With many classes it is the Brier score: cross-entropy turns up from overconfidence on a
        few rows while accuracy is still rising.
        """
        if self.kind != "multiclass":
            return float(self.losses(scores, targets).mean())
        truth = nn.functional.one_hot(targets, self.outputs)
        return float((scores.softmax(1) - truth).square().sum(1).mean())

    def strata(self, targets: Tensor) -> Tensor:
        """Return a group number per row: its class, or for values which tail it lies in."""
        if not self.is_regression:
            return targets
        ranks = targets.argsort(0).argsort(0) / len(targets)
        return torch.where((ranks >= 0.98).any(1), 2, (ranks >= 0.02).all(1).long())

    def shift(self, scores: Tensor) -> Tensor:
        """Fold the decision threshold into class scores, so that the largest one wins."""
        if self.kind != "binary" or self.threshold == 0.5:
            return scores
        return scores - scores.new_tensor([1 - self.threshold, self.threshold]).log()

    def decide(self, scores: Tensor) -> Tensor:
        """Return the predicted class numbers, or the predicted values."""
        return scores if self.is_regression else self.shift(scores).argmax(1)

    def baseline(self, targets: Tensor) -> Tensor:
        """Return the scores ``[outputs]`` of a model that sees no features."""
        if self.is_regression:
            return targets.mean(0)
        counts = torch.bincount(targets, minlength=self.outputs) + 1.0
        return (counts / counts.sum()).log()

    def measure(self, scores: Tensor, targets: Tensor) -> dict[str, float]:
        """Return whichever of ``accuracy``, ``auc`` and ``r2`` these rows define."""
        from sklearn.metrics import r2_score, roc_auc_score

        scores, targets = scores.detach().cpu(), targets.cpu()
        if self.is_regression:
            return {"r2": float(r2_score(targets, scores))} if len(targets) > 1 else {}
        if not len(targets):
            return {}
        metrics = {"accuracy": float((self.decide(scores) == targets).double().mean())}
        if self.kind == "binary" and len(targets.unique()) == 2:
            metrics["auc"] = float(roc_auc_score(targets, scores[:, 1] - scores[:, 0]))
        return metrics
