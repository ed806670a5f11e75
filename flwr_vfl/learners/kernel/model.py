"""The default learner as an `Estimator`, and the two rounds of sums that it learns from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import special
from torch import Tensor

from flwr_vfl.data.features.layout import Column
from flwr_vfl.learners.estimator import Estimator, Floats, Problem
from flwr_vfl.learners.kernel.basis import Array, Basis
from flwr_vfl.learners.kernel.interactions import add_kernels
from flwr_vfl.learners.kernel.posterior import VALUE_DEVIATION, Measurement, Posterior
from flwr_vfl.models.task import Loss
from flwr_vfl.store.storage import nest, unnest

# Up to this many classes each get a logistic model, which serves a rare one better. More share one.
_FEW_CLASSES = 4
_PREDICTED_ROWS = 8192
# The time of a set grows with its rows times its features.
_MOST_CELLS = 192 * 196_608
_SMALLEST_SHARE = 1e-6
# With known labels, the sums are planned as if they had this little noise.
_CLEAR_DEVIATION, _CLEAR_FEATURES = 0.05, 1024


@dataclass
class SumsFit:
    """A fit between its sets of sums. It asks for each set with `plan`, and gets it by `receive`.

    Attributes
    ----------
    base : ndarray
        ``[outputs]``, the targets' means. Their sum over the rows has noise of `base_deviation`.
    state : dict
        All that has been fitted so far, so that another process can go on.
    """

    columns: Sequence[Column]
    inputs: Array
    loss: Loss
    base: Array
    base_deviation: float
    state: dict[str, Array] = field(default_factory=dict)
    weights: Array | None = None

    def __post_init__(self) -> None:
        stored = unnest("basis", self.state)
        is_new = "directions/0" not in self.state
        self._basis = (
            Basis.fit(self.columns, self.inputs) if is_new else Basis(self.columns, stored)
        )
        self._features = self._basis.features(self.inputs)

    def plan(self, number: int, deviation: float, most: int) -> None:
        """Choose up to `most` features for set `number`. The second set adds the kernels."""
        if number:
            add_kernels(self._basis, self._features, np.hstack([p.weights for p in self._fit()]))
            self._features = self._basis.features(self.inputs)
        # Several classes are measured together, by what the rarest needs.
        posteriors = self._posteriors()
        posterior = posteriors[int(self.base.argmin()) if len(posteriors) > 1 else 0]
        if number:
            posterior.observe(self._measurements(posteriors.index(posterior), len(posteriors)))
        directions, gains = posterior.plan(deviation, min(most, _MOST_CELLS // len(self.inputs)))
        if self.weights is not None:
            gains = gains * self.weights
        self.state |= nest("basis", self._basis.state)
        self.state |= {f"directions/{number}": directions, f"gains/{number}": gains}

    def width(self, number: int) -> int:
        """Return how many features set `number` has."""
        return int(self.state[f"directions/{number}"].shape[1])

    def measured(self, number: int, rows: slice) -> Array:
        """Return these rows' features of set `number`. Each row's norm is at most 1."""
        directions, gains = (self.state[f"{name}/{number}"] for name in ("directions", "gains"))
        return np.asarray(self._features[rows] @ directions * gains[rows, None].astype(np.float32))

    def receive(self, number: int, sums: Array, deviation: float, centre: Array) -> None:
        """Take the sums ``[width, outputs]`` of set `number` against the targets less `centre`."""
        directions, gains = (self.state[f"{name}/{number}"] for name in ("directions", "gains"))
        sums = sums + directions.T @ self._features.sums(gains[:, None]) * (centre - self.base)
        self.state |= {f"sums/{number}": sums, f"deviation/{number}": np.array([deviation])}

    def finish(self) -> "KernelModel":
        """Return the fitted model."""
        posteriors, model = self._fit(), KernelModel(self.columns)
        weights = np.hstack([posterior.weights for posterior in posteriors])
        link = "each class" if len(posteriors) > 1 else "identity"
        model.state = nest("basis", self._basis.state)
        model.state |= {f"weights/{link}": weights.astype(np.float32), "base": self.base}
        return model

    def _posteriors(self) -> list[Posterior]:
        is_split = self.loss == "softmax" and len(self.base) <= _FEW_CLASSES
        loss: Loss = "logistic" if is_split else self.loss
        terms = self._basis.terms()
        return [
            Posterior(self._features, terms, base, loss, unnest(f"fit/{index}", self.state))
            for index, base in enumerate(np.split(self.base, len(self.base) if is_split else 1))
        ]

    def _fit(self) -> list[Posterior]:
        posteriors = self._posteriors()
        for index, posterior in enumerate(posteriors):
            posterior.fit(self._measurements(index, len(posteriors)))
            self.state |= nest(f"fit/{index}", posterior.state())
        return posteriors

    def _measurements(self, index: int, count: int) -> list[Measurement]:
        """Return the sums so far of one of `count` equal parts of the outputs, and the base's."""
        state, rows = self.state, len(self.inputs)
        gains = np.ones(rows) if self.weights is None else self.weights
        zeros = np.zeros((1, len(self.base) // count))
        found = [
            Measurement(np.eye(self._features.thin.shape[1], 1), gains, zeros, self.base_deviation)
        ]
        for number in range(len(unnest("sums", state))):
            sums = np.hsplit(state[f"sums/{number}"], count)[index]
            directions, gains = state[f"directions/{number}"], state[f"gains/{number}"]
            found.append(Measurement(directions, gains, sums, state[f"deviation/{number}"][0]))
        return found


class KernelModel(Estimator):
    """Scores that are linear in the features of a `Basis`."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self.state: dict[str, Array] = {}

    def fit(self, train: Problem, held_out: Problem) -> None:
        """Fit known labels, from sums without noise."""
        targets, weights = train.targets, train.weights / train.weights.mean()
        if train.loss == "squared":
            centre, spread = targets.mean(0), targets.std(0).clip(min=1e-12)
            targets = 0.5 + (targets - centre) / spread * VALUE_DEVIATION
        base = (weights @ targets / len(targets)).clip(_SMALLEST_SHARE, 1 - _SMALLEST_SHARE)
        fit = SumsFit(self._columns, train.inputs, train.loss, base, _CLEAR_DEVIATION, {}, weights)
        for number in range(2):
            fit.plan(number, _CLEAR_DEVIATION, _CLEAR_FEATURES)
            starts = range(0, len(targets), _PREDICTED_ROWS)
            blocks = (slice(start, start + _PREDICTED_ROWS) for start in starts)
            sums = sum(fit.measured(number, rows).T @ (targets[rows] - base) for rows in blocks)
            fit.receive(number, np.asarray(sums), _CLEAR_DEVIATION, base)
        self.state = fit.finish().state
        if train.loss == "squared":
            self.state["weights/identity"] *= spread
            self.state["weights/identity"][0] += centre

    def predict(self, inputs: Floats) -> Floats:
        """Return the scores ``[rows, outputs]``: log-odds or values, less those of the base."""
        basis, base = Basis(self._columns, unnest("basis", self.state)), self.state["base"]
        ((link, weights),) = unnest("weights", self.state).items()
        blocks = np.array_split(inputs, range(_PREDICTED_ROWS, len(inputs), _PREDICTED_ROWS))
        scores = np.vstack([basis.features(block) @ weights for block in blocks]).astype(float)
        if link == "each class":
            return np.asarray(special.log_expit(scores + special.logit(base)) - np.log(base))
        return scores

    def estimate(self, inputs: Floats, loss: Loss) -> tuple[Floats, Floats]:
        """Return the expected targets ``[rows, outputs]``, and the base that scores leave out."""
        scores, base = self.predict(inputs), self.state["base"]
        if loss == "squared":
            return scores, np.zeros_like(base)
        if loss == "softmax":
            return special.softmax(scores + np.log(base), 1), base
        return special.expit(scores + special.logit(base)), base

    def state_dict(self) -> dict[str, Tensor]:
        """Return the basis and the weights."""
        return as_tensors(self.state)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""
        self.state = as_arrays(state)


def as_tensors(state: Mapping[str, Array]) -> dict[str, Tensor]:
    """Return a state in the form that is stored."""
    return {name: torch.from_numpy(np.array(value, order="C")) for name, value in state.items()}


def as_arrays(state: Mapping[str, Tensor]) -> dict[str, Array]:
    """Undo `as_tensors`."""
    return {name: value.cpu().numpy() for name, value in state.items()}
