"""The extension point for a party's own kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from flwr_vfl.models.task import Loss

Floats = NDArray[np.floating]


@dataclass(frozen=True)
class Problem:
    """Rows to fit. Scores ``s`` should minimise the weighted `loss` of ``offset + s``.

    Attributes
    ----------
    inputs : ndarray
        ``[rows, ...]``, preprocessed: scaled numbers, one-hot categories, and no NaN.
    targets : ndarray
        ``[rows, outputs]``: one column of 0 and 1 for ``"logistic"``, one-hot classes for
        ``"softmax"``, and values for ``"squared"``.
    offset : ndarray
        ``[rows, outputs]``, the scores that the label holder already has.
    weights : ndarray
        ``[rows]``.
    seed : int
        For every random draw, so that a repeated request gets the same answer.
    """

    inputs: Floats
    targets: Floats
    offset: Floats
    weights: Floats
    loss: Loss
    seed: int

    def take(self, rows: NDArray[np.intp]) -> Self:
        """Return some of the rows."""
        names = ("inputs", "targets", "offset", "weights")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})


class Estimator(ABC):
    """Base class of a model that is fitted in one go. A party fits one for each fold."""

    @abstractmethod
    def fit(self, train: Problem, held_out: Problem) -> None:
        """Fit `train`. Use `held_out` for early stopping at most, as its scores will be sent."""

    @abstractmethod
    def predict(self, inputs: Floats) -> Floats:
        """Return the scores ``[rows, outputs]``, without any offset."""

    def contributions(self, inputs: Floats) -> Floats | None:
        """Return each column's part of the scores, ``[rows, outputs, columns]``, if known.

        Otherwise it is taken as the change in score when that column is left blank.
        """
        return None

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]:
        """Return the fitted model. Text can be stored as a tensor of its bytes."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""
