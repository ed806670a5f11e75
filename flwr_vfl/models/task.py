"""What is predicted: the loss, the decision and the scores of each kind of task."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal, Self

import torch
from torch import Tensor, nn

Loss = Literal["logistic", "softmax", "squared"]
LossName = Literal["squared", "poisson", "tweedie", "gamma"]

_POWERS: dict[LossName, float] = {"squared": 0, "poisson": 1, "tweedie": 1.5, "gamma": 2}
_LARGEST_LOG, _SMALLEST_SHARE = 30.0, 0.01

LOSSES: dict[str, Loss] = {"binary": "logistic", "multiclass": "softmax", "regression": "squared"}
HEADLINES = {"binary": "auc", "multiclass": "accuracy", "regression": "r2"}
METRIC_NAMES = {"accuracy": "accuracy", "auc": "AUC", "r2": "R²"}


def weighted_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    """Return the mean over the rows of `values`, ``[rows]`` or ``[rows, outputs]``."""
    if weights is None:
        return values.mean(0)
    return weights.to(values) @ values / weights.sum().to(values)


def rows_of(values: Tensor | None, rows: Tensor | slice) -> Tensor | None:
    """Return some rows of a tensor that may be None, as weights are."""
    return None if values is None else values[rows]


@dataclass(frozen=True)
class Link:
    """A regression's loss, with the link from a head's scores to the predicted values.

    Under the squared error, a score is the standardised value itself. Under the Tweedie family's
    deviances, it is the logarithm of the value over the target's mean.

    Attributes
    ----------
    zeros : tuple of float
        What 0 is standardised to, for each target that is never negative, and else minus infinity.
        Empty if no target has such a floor.
    """

    loss: LossName = "squared"
    zeros: tuple[float, ...] = ()

    @property
    def power(self) -> float:
        """A row's variance grows as this power of its mean."""
        return _POWERS[self.loss]

    @property
    def is_log(self) -> bool:
        """Whether scores are logarithms, so that the parties' points multiply."""
        return self.loss != "squared"

    def values(self, scores: Tensor) -> Tensor:
        """Return the standardised values ``[rows, targets]`` that `scores` predict."""
        if not self.zeros:
            return scores
        zeros = scores.new_tensor(self.zeros[: scores.shape[1]])
        if self.is_log:
            return -zeros * scores.clamp_max(_LARGEST_LOG).expm1()
        return scores.maximum(zeros)

    def relative(self, values: Tensor) -> Tensor:
        """Return standardised `values` as multiples of the mean. Every target must have a floor."""
        return (1 - values / values.new_tensor(self.zeros)).clamp_min(0)

    def losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Return each row's squared error, or half its deviance less a term of the target alone."""
        if not self.is_log:
            return (scores - targets).square().mean(1)
        scores = scores.clamp(-_LARGEST_LOG, _LARGEST_LOG)
        mean, target = (
            (k * scores).expm1() / k if k else scores for k in (2 - self.power, 1 - self.power)
        )
        return (mean - self.relative(targets) * target).mean(1)

    def misfit(self, values: Tensor, targets: Tensor, weights: Tensor | None) -> float:
        """Return the figure by which links are compared: the Poisson loss of their `values`.

        The squared error would be decided by a few large rows, and overlook a price of 0.
        """
        logs = self.relative(values.double()).clamp_min(_SMALLEST_SHARE).log()
        return float(weighted_mean(Link("poisson", self.zeros).losses(logs, targets), weights))

    def balance(self, scores: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
        """Return the shift ``[targets]`` of `scores` after which the values have the true total."""
        total = weighted_mean(targets.double(), weights)
        shift = torch.zeros_like(total)
        for halvings in range(24):
            excess = weighted_mean(self.values(scores.double() + shift), weights) - total
            shift -= excess.sign() / 2**halvings
        return shift.to(scores)

    def state(self) -> Tensor:
        """Return the power, and then the zeros."""
        return torch.tensor([self.power, *self.zeros], dtype=torch.float64)

    @classmethod
    def from_state(cls, state: Tensor) -> Self:
        """Undo `state`."""
        power, *zeros = state.tolist()
        return cls(next(loss for loss in _POWERS if _POWERS[loss] == power), tuple(zeros))


@dataclass(frozen=True)
class Task:
    """A prediction task. Scores are ``[rows, outputs]``: a logit per class, or a value per target.

    Targets are class numbers ``[rows]``, with 1 the positive class of a binary task, or
    standardised values ``[rows, outputs]``. Sample weights are ``[rows]``, or None for equal ones.
    Only a head that is being fitted has scores on the scale of a `link`. A model's have passed it.
    Such a head may also put `emphasis` on classes: each one's rows count that many times, and its
    logit is raised to match, so that the best scores stay the true logits.
    """

    kind: Literal["binary", "multiclass", "regression"]
    outputs: int
    threshold: float = 0.5
    link: Link = Link()
    emphasis: tuple[float, ...] = ()
    # Whether the blocks are the parties' own scores. They are few, and all of them informative.
    from_scores: bool = field(default=False, compare=False)

    @property
    def is_regression(self) -> bool:
        """Whether the targets are values rather than classes."""
        return self.kind == "regression"

    def headline(self, measured: Container[str]) -> str:
        """Return the metric that sums a model up. Rows of one class have no AUC."""
        return HEADLINES[self.kind] if HEADLINES[self.kind] in measured else "accuracy"

    def losses(self, scores: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return each row's cross-entropy or its link's loss, times its weight."""
        if self.is_regression:
            losses = self.link.losses(scores, targets)
        else:
            emphasis = scores.new_tensor(self.emphasis) if self.emphasis else None
            scores = scores if emphasis is None else scores + emphasis.log()
            losses = nn.functional.cross_entropy(scores, targets, emphasis, reduction="none")
        return losses if weights is None else losses * weights

    def risk(self, scores: Tensor, targets: Tensor, weights: Tensor | None = None) -> float:
        """Return the figure that early stopping minimises.

        With many classes it is the Brier score: cross-entropy turns up from overconfidence on a
        few rows while accuracy is still rising.
        """
        if self.kind != "multiclass":
            return float(weighted_mean(self.losses(scores, targets), weights))
        if self.emphasis:
            emphasis = scores.new_tensor(self.emphasis)
            scores = scores + emphasis.log()
            weights = emphasis[targets] * (1 if weights is None else weights)
        truth = nn.functional.one_hot(targets, self.outputs)
        return float(weighted_mean((scores.softmax(1) - truth).square().sum(1), weights))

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

    def baseline(self, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the scores ``[outputs]`` of a model that sees no features."""
        if self.is_regression:
            return weighted_mean(targets, weights)
        # On the CPU, where a weighted count is deterministic.
        counts = torch.bincount(
            targets.cpu(), None if weights is None else weights.cpu(), self.outputs
        )
        counts = counts.to(targets.device) + 1.0
        return (counts / counts.sum()).log()

    def measure(
        self, scores: Tensor, targets: Tensor, weights: Tensor | None = None
    ) -> dict[str, float]:
        """Return whichever of ``accuracy``, ``auc`` and ``r2`` these rows define."""
        scores, targets = scores.detach().cpu(), targets.cpu()
        weights = None if weights is None else weights.cpu().double()
        if self.is_regression:
            if len(targets) < 2:
                return {}
            from sklearn.metrics import r2_score

            return {"r2": float(r2_score(targets, scores, sample_weight=weights))}
        if not len(targets):
            return {}
        metrics = {
            "accuracy": float(weighted_mean((self.decide(scores) == targets).double(), weights))
        }
        if self.kind == "binary" and len(targets.unique()) == 2:
            metrics["auc"] = _auc(scores[:, 1] - scores[:, 0], targets, weights)
        return metrics


def _auc(ranking: Tensor, targets: Tensor, weights: Tensor | None) -> float:
    """Return ``sklearn.metrics.roc_auc_score``, without its milliseconds of argument checks.

    A jackknife or a bootstrap calls this hundreds of times.
    """
    weights = torch.ones(len(targets), dtype=torch.float64) if weights is None else weights
    ties = ranking.unique(return_inverse=True)[1]
    positive, negative = (ties.bincount(weights * (targets == label)) for label in (1, 0))
    pairs = positive @ (negative.cumsum(0) - negative / 2)
    return float(pairs / (positive.sum() * negative.sum()))


def score_count(task: Task) -> int:
    """Return how many scores describe a row: the log-odds, or one per class or target."""
    return 1 if task.kind == "binary" else task.outputs


def encode_targets(task: Task, targets: Tensor) -> Tensor:
    """Return `targets` as one column per score."""
    if task.is_regression:
        return targets
    return nn.functional.one_hot(targets, task.outputs)[:, -score_count(task) :]


def as_outputs(task: Task, scores: Tensor) -> Tensor:
    """Return `scores` as a head gives them, which for two classes is two logits."""
    return nn.functional.pad(scores, (task.outputs - scores.shape[-1], 0))
