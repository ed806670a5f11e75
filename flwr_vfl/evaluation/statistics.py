"""The statistics that a model is validated by. ``docs/audit.md`` defines each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flwr_vfl.models.task import METRIC_NAMES, Task, as_outputs, rows_of

Floats = NDArray[np.float64]

_BINARY = Task("binary", 2)
CALIBRATION_BINS = 10
STATISTIC_NAMES = METRIC_NAMES | {
    "pr_auc": "PR-AUC",
    "ks": "KS",
    "brier": "Brier score",
    "ece": "calibration error",
    "log_loss": "log loss",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "rmse": "RMSE",
    "mae": "MAE",
    "bias": "bias",
}


def figure(value: float) -> str:
    """Write a statistic with three decimals, unless it is very large or very small."""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.1e}" if 0 < abs(value) < 0.0005 else f"{value:.3f}"


@dataclass(frozen=True)
class Scored:
    """Rows with a model's scores, their true targets and any weights, all on the CPU.

    The shapes are those of `Task`, and a regression's values are in the target's own units.
    """

    task: Task
    scores: Tensor
    targets: Tensor
    weights: Tensor | None = None

    @classmethod
    def of(
        cls, task: Task, scores: Tensor, targets: Tensor, weights: Tensor | None, scale: Tensor
    ) -> Self:
        """Take a model's tensors. `scale` has the mean and deviation of a regression's targets."""
        scores, targets = scores.detach().cpu(), targets.cpu()
        if task.is_regression:
            mean, spread = scale.cpu().double()
            scores, targets = scores.double() * spread + mean, targets.double() * spread + mean
        return cls(task, scores, targets, None if weights is None else weights.cpu())

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Tensor | NDArray[Any]) -> Self:
        rows = torch.as_tensor(rows)
        weights = rows_of(self.weights, rows)
        return replace(self, scores=self.scores[rows], targets=self.targets[rows], weights=weights)

    @cached_property
    def weight(self) -> Floats:
        """``[rows]``, all ones if there are no weights."""
        return np.ones(len(self)) if self.weights is None else self.weights.double().numpy()

    @cached_property
    def truth(self) -> NDArray[Any]:
        """The targets as an array."""
        return self.targets.numpy()

    @cached_property
    def decided(self) -> NDArray[Any]:
        """The predicted classes ``[rows]``, or values ``[rows, outputs]``."""
        return self.task.decide(self.scores).numpy()

    @cached_property
    def ranking(self) -> Floats:
        """A binary task's log-odds, which still tell rows apart where probabilities round to 1."""
        return (self.scores[:, 1] - self.scores[:, 0]).double().numpy()

    @cached_property
    def forecast(self) -> tuple[Floats, Floats]:
        """What each row's prediction claims, and what came true.

        That is the positive class's probability and the label; with many classes, the predicted
        class's probability and whether it is right; or a regression's first value and target.
        """
        if self.task.is_regression:
            return self.decided[:, 0], self.truth[:, 0]
        chances = self.scores.double().softmax(1).numpy()
        if self.task.kind == "binary":
            return chances[:, 1], self.truth.astype(np.float64)
        return chances.max(1), (self.decided == self.truth).astype(np.float64)

    @cached_property
    def calibration_bins(self) -> NDArray[np.intp]:
        """Each row's bin, among `CALIBRATION_BINS` of equal width in probability."""
        return np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], self.forecast[0])

    def losses(self) -> dict[str, Floats]:
        """Return each row's term of the statistics that are plain means."""
        if self.task.is_regression:
            error = self.forecast[0] - self.forecast[1]
            # Several targets have units of their own, which cannot be averaged.
            return {"mae": np.abs(error), "bias": error} if self.task.outputs == 1 else {}
        logs = self.scores.double().log_softmax(1)
        own = logs.gather(1, self.targets[:, None])[:, 0]
        brier = ((2 * logs).exp().sum(1) - 2 * own.exp() + 1).clamp_min(0).numpy()
        return {
            "accuracy": (self.decided == self.truth).astype(np.float64),
            "brier": brier / 2 if self.task.kind == "binary" else brier,
            "log_loss": -own.numpy(),
        }

    def by_class(self, names: Sequence[str]) -> list[dict[str, Any]]:
        """Return each class's recall, precision and AUC against the rest, lowest recall first."""
        truth, decided, weight = self.truth, self.decided, self.weight
        logs, lines = self.scores.double().log_softmax(1), list[dict[str, Any]]()
        for index in np.unique(truth):
            own, named = truth == index, decided == index
            mistakes = np.bincount(decided, weight * (own & ~named))
            ranked = as_outputs(_BINARY, logs[:, index, None]), torch.from_numpy(own).long()
            hits = float(weight @ (own & named))
            lines.append(
                {
                    "class": names[index],
                    "rows": int(own.sum()),
                    "recall": hits / float(weight @ own),
                    "precision": hits / float(weight @ named) if named.any() else None,
                    "auc": _BINARY.measure(*ranked, self.weights).get("auc"),
                    "taken_for": names[int(mistakes.argmax())] if mistakes.any() else None,
                }
            )
        return sorted(lines, key=lambda line: line["recall"])

    def statistics(self) -> dict[str, float]:
        """Return every statistic that these rows define, in the order of `STATISTIC_NAMES`."""
        from sklearn import metrics

        found: dict[str, Any] = self.task.measure(self.scores, self.targets, self.weights)
        if not found:
            return {}
        truth, weight, (claimed, actual) = self.truth, self.weight, self.forecast
        found = {name: np.average(t, weights=weight) for name, t in self.losses().items()} | found
        if "mae" in found:
            found["rmse"] = metrics.root_mean_squared_error(actual, claimed, sample_weight=weight)
        if not self.task.is_regression:
            gaps = np.bincount(self.calibration_bins, weight * (claimed - actual))
            found["ece"] = np.abs(gaps).sum() / weight.sum()
        if "auc" in found:
            false, true, _ = metrics.roc_curve(truth, self.ranking, sample_weight=weight)
            found["ks"] = np.abs(true - false).max()
            found["pr_auc"] = metrics.average_precision_score(
                truth, self.ranking, sample_weight=weight
            )
        if self.task.kind == "multiclass":
            macro = {"average": "macro", "sample_weight": weight, "zero_division": 0}
            found["balanced_accuracy"] = metrics.recall_score(
                truth, self.decided, labels=np.unique(truth), **macro
            )
            found["macro_f1"] = metrics.f1_score(truth, self.decided, **macro)
        return {name: float(found[name]) for name in STATISTIC_NAMES if name in found}
