"""Fit an estimator once per fold, so that no training row is scored by a model that saw it.

In-sample scores would make the label holder trust whichever party overfits most.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from flwr_vfl.data.features.layout import Column
from flwr_vfl.errors import InputError
from flwr_vfl.learners.estimator import Estimator, Floats, Problem
from flwr_vfl.learners.learner import Learner
from flwr_vfl.models.task import Loss
from flwr_vfl.randomness import derive_generator, derive_key, derive_seed
from flwr_vfl.store import storage

if TYPE_CHECKING:
    from flwr_vfl.learners.kernel.model import KernelModel

_FOLDS, _FOLDS_IF_FEW, _FEW_ROWS = 3, 5, 5000
_MOST_FITTED, _MOST_HELD_OUT = 150_000, 30_000
_SMALLEST_PROBABILITY = 1e-7
_SHORTEST_STEP = 0.5
_LIKELIEST_CLASSES = 3


class FoldEnsemble(nn.Module):
    """The mean of the folds' estimators. Before the first fit, every score is zero."""

    def __init__(self, build: Callable[[], Estimator], outputs: int) -> None:
        super().__init__()
        self.build, self.outputs = build, outputs
        self.estimators: list[Estimator] = []
        self._state: dict[str, Tensor] = {}
        self._out_of_fold: tuple[Tensor, Tensor] | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the scores ``[rows, outputs]`` of rows that were not trained on."""
        rows = inputs.detach().cpu().numpy()
        total = np.zeros((len(rows), self.outputs))
        for estimator in self.estimators if len(rows) else ():
            total += self._scores(estimator, rows) / len(self.estimators)
        return torch.from_numpy(total).to(inputs)

    def out_of_fold(self, inputs: Tensor) -> Tensor:
        """Return the scores of all training rows, each from the estimator that left it out."""
        if self._out_of_fold is None or not torch.equal(self._out_of_fold[0], inputs):
            rows, scores = inputs.cpu().numpy(), np.zeros((len(inputs), self.outputs))
            for fold, estimator in enumerate(self.estimators):
                own = self._state["folds"].cpu().numpy() == fold
                scores[own] = self._scores(estimator, rows[own])
            self._out_of_fold = inputs, torch.from_numpy(scores).to(inputs)
        return self._out_of_fold[1].clone()

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        """Return each training row's fold, the mean offset, and each estimator under its number."""
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> Any:  # type: ignore[override]
        """Restore what `state_dict` returned. The same state again costs nothing."""
        if state.keys() == self._state.keys() and all(
            torch.equal(value.cpu(), self._state[key]) for key, value in state.items()
        ):
            return
        count = int(state["folds"].max()) + 1 if "folds" in state else 0
        self.estimators = [self.build() for _ in range(count)]
        for fold, estimator in enumerate(self.estimators):
            estimator.load_state_dict(storage.unnest(str(fold), state))
        # Sorted, because a digest of the weights follows this order.
        self._state, self._out_of_fold = {key: state[key].cpu() for key in sorted(state)}, None

    def _scores(self, estimator: Estimator, rows: Floats) -> Floats:
        scores = np.asarray(estimator.predict(rows))
        if scores.shape != (len(rows), self.outputs):
            raise InputError(
                f"{type(estimator).__name__}.predict must give the shape [rows, {self.outputs}], "
                f"and gives {list(scores.shape)} for {len(rows)} rows."
            )
        return scores


class CrossFitted(Learner):
    """A learner made of an `Estimator`, which it fits anew for every gradient."""

    module: FoldEnsemble

    def __init__(
        self, build: Callable[[], Estimator], outputs: int, columns: Sequence[Column], key: bytes
    ) -> None:
        build()  # Mistakes in its settings show now, and not after the first gradient.
        self.module, self.columns, self._key = FoldEnsemble(build, outputs), columns, key

    def embed(self, inputs: Tensor, *, is_training: bool = False) -> Tensor:
        """Return out-of-fold scores for the training rows, and the folds' mean for others."""
        return self.module.out_of_fold(inputs) if is_training else self.module.forward(inputs)

    def solve(self, inputs: Tensor, gradient: Tensor, loss: Loss, weights: Tensor | None) -> None:
        """Minimise the loss whose `gradient` ``[rows, outputs]`` in the scores this is.

        A classification's gradient is the probabilities less the one-hot label, so it gives both.
        """
        gradient = gradient.double().cpu()
        if loss == "squared":
            targets, offset = -gradient, torch.zeros_like(gradient)
        elif loss == "logistic":
            targets = (gradient < 0).double()
            offset = (gradient + targets).logit(_SMALLEST_PROBABILITY)
        else:
            targets = nn.functional.one_hot(gradient.argmin(1), gradient.shape[1]).double()
            offset = (gradient + targets).clamp(_SMALLEST_PROBABILITY, 1).log()
        weights = torch.ones(len(inputs)) if weights is None else weights
        rows, seed = inputs.cpu().numpy(), derive_seed(self._key, "estimator") % 2**31
        self._fit(Problem(rows, targets.numpy(), offset.numpy(), weights.numpy(), loss, seed))

    def imitate(
        self,
        teacher: "KernelModel",
        inputs: Tensor,
        loss: Loss,
        hooks: Callable[[Tensor], Tensor] | None,
    ) -> None:
        """Fit one estimator to the targets that `teacher` has estimated from noisy sums.

        There are no labels to hold out, so it needs no folds. `hooks` may change the gradient
        ``base - targets``. A row of uncertain class comes once for each of its likeliest classes,
        weighted by their probabilities, so that an estimator sees only ordinary labels.
        """
        estimator, base = self.module.build(), teacher.estimate(inputs[:1].cpu().numpy(), loss)[1]
        is_teacher = type(estimator) is type(teacher)
        if hooks or not is_teacher:
            estimate = teacher.estimate(inputs.cpu().numpy(), loss)[0]
            gradient = torch.from_numpy(base - estimate).to(inputs)
            changed = hooks(gradient.clone()) if hooks else gradient
            is_teacher &= torch.equal(changed, gradient)
        if is_teacher:
            estimator = teacher
        else:
            rows = inputs.cpu().numpy()  # A hook may have changed them in place.
            order = torch.randperm(len(rows), generator=derive_generator(self._key, "folds"))
            chosen, targets = order[:_MOST_FITTED].numpy(), base - changed.double().cpu().numpy()
            seed, count = derive_seed(self._key, "estimator") % 2**31, math.ceil(len(chosen) / 10)
            fitted, held_out = (
                _with_labels(rows[part], targets[part], base, loss, seed)
                for part in (chosen[min(count, len(chosen) - 1) :], chosen[:count])
            )
            estimator.fit(fitted, held_out)
        offset = torch.from_numpy(_offset(base, loss))
        state = {"folds": torch.zeros(len(inputs), dtype=torch.uint8), "offset": offset}
        self.module.load_state_dict(state | storage.nest("0", estimator.state_dict()))

    def key_for(self, *purpose: str | int) -> bytes:
        """Return a secret of this learner's owner."""
        return derive_key(self._key, *purpose)

    def follow(
        self,
        inputs: Tensor,
        gradient: Tensor,
        version: int,
        rate: float,
        embeddings: Tensor | None = None,
    ) -> None:
        """Regress on the present embeddings, moved by one deviation against the gradient."""
        if (size := gradient.double().square().mean().sqrt()) > 0:
            now = self.embed(inputs, is_training=True) if embeddings is None else embeddings
            step = rate * now.var(0, correction=0).mean().sqrt().clamp_min(_SHORTEST_STEP)
            self.solve(inputs, step * gradient / size - now, "squared", None)

    def contributions(self, inputs: Tensor) -> Tensor:
        """Return each column's part of the scores, ``[rows, outputs, columns]``."""
        rows, ensemble = inputs.cpu().numpy(), self.module
        known = [estimator.contributions(rows) for estimator in ensemble.estimators if len(rows)]
        if parts := [part for part in known if part is not None]:
            return torch.from_numpy(np.mean(parts, axis=0))
        return occlusion(ensemble.forward, inputs, self.columns).double().cpu()

    def state(self) -> dict[str, Tensor]:
        """Return the fitted estimators."""
        return storage.nest("weights", self.module.state_dict())

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state` returned."""
        self.module.load_state_dict(storage.unnest("weights", state))

    def _fit(self, problem: Problem) -> None:
        rows = len(problem.inputs)
        count = min(rows, _FOLDS_IF_FEW if rows < _FEW_ROWS else _FOLDS)
        shuffled = torch.randperm(rows, generator=derive_generator(self._key, "folds")).numpy()
        # Dealt out in the order of the targets, so that every fold gets its share of a rare class
        # or of a tail.
        strata = problem.targets.argmax(1) if problem.loss == "softmax" else problem.targets[:, 0]
        folds = np.empty(rows, np.uint8)
        folds[shuffled[np.argsort(strata[shuffled], kind="stable")]] = np.arange(rows) % count
        state = {"folds": torch.from_numpy(folds)} if count > 1 else {}
        state["offset"] = torch.from_numpy(problem.offset.mean(0))
        for fold in range(count if count > 1 else 0):
            left_out, estimator = folds[shuffled] == fold, self.module.build()
            fitted, held_out = shuffled[~left_out], shuffled[left_out]
            estimator.fit(
                _sample(problem, strata, fitted, _MOST_FITTED),
                _sample(problem, strata, held_out, _MOST_HELD_OUT),
            )
            state |= storage.nest(str(fold), estimator.state_dict())
        # Through the stored form, so that this process and a new one give the same scores.
        self.module.load_state_dict(state)


def _offset(base: Floats, loss: Loss) -> Floats:
    """Return the scores of a model that knows only the `base`."""
    return base if loss == "squared" else np.log(base / (1 - base) if loss == "logistic" else base)


def _with_labels(inputs: Floats, targets: Floats, base: Floats, loss: Loss, seed: int) -> Problem:
    """Return the problem of fitting expected `targets`, in terms of weighted labels."""
    if loss == "squared":
        return Problem(inputs, targets, np.zeros_like(targets), np.ones(len(inputs)), loss, seed)
    shares = (np.hstack([1 - targets, targets]) if loss == "logistic" else targets).clip(1e-6, 1)
    classes = np.argsort(-shares, axis=1, kind="stable")[:, :_LIKELIEST_CLASSES]
    weights = np.take_along_axis(shares, classes, 1)
    weights /= weights.sum(1, keepdims=True)
    labels = np.eye(shares.shape[1])[classes.ravel()][:, -len(base) :]
    offset = _offset(base, loss) + np.zeros_like(labels)
    return Problem(inputs.repeat(classes.shape[1], 0), labels, offset, weights.ravel(), loss, seed)


def _sample(
    problem: Problem, strata: NDArray[Any], shuffled: NDArray[np.intp], most: int
) -> Problem:
    """Return up to `most` of the `shuffled` rows, so that a rare class keeps all of its own.

    The classes get equal numbers as far as they have them, and weights restore their shares.
    """
    if len(shuffled) <= most or problem.loss == "squared":
        return problem.take(shuffled[:most])
    classes = strata[shuffled].astype(np.intp)
    counts, ranks = np.bincount(classes), np.empty_like(classes)
    ranks[classes.argsort(kind="stable")] = np.concatenate([np.arange(n) for n in counts])
    kept = np.sort(ranks.argsort(kind="stable")[:most])
    sample, classes = problem.take(shuffled[kept]), classes[kept]
    return replace(sample, weights=sample.weights * counts[classes] / np.bincount(classes)[classes])


def occlusion(
    function: Callable[[Tensor], Tensor], inputs: Tensor, columns: Sequence[Column]
) -> Tensor:
    """Return how much `function` falls when each column is blank, along a new last dimension."""
    whole, changes = function(inputs), []
    for column in columns:
        blanked = inputs.flatten(1).clone()
        blanked[:, column.start : column.stop] = 0
        changes.append(whole - function(blanked.view_as(inputs)))
    return torch.stack(changes, dim=-1)
