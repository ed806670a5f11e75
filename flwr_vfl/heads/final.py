"""The interface of a model's final head. `network` and `points` have the two kinds."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from flwr_vfl.heads.head import Examples
from flwr_vfl.heads.intervals import Interval
from flwr_vfl.models.task import Link, Task, score_count
from flwr_vfl.plugins import Reference
from flwr_vfl.store import storage


@dataclass(frozen=True)
class HeadPlan:
    """What a final head is built from.

    Attributes
    ----------
    source : Reference
        The setting ``head``.
    takes_scores : bool
        Whether each block is its party's own score of the row, and not a free embedding.
    """

    source: Reference
    widths: Mapping[str, int]
    task: Task
    takes_scores: bool
    max_influence: float | None
    trusted: Collection[str]


class FinalHead(ABC):
    """A torch `module` from blocks to scores, with the way to fit and calibrate it.

    Features are the blocks side by side, ``[rows, sum of widths]``, and masks ``[rows, parties]``.

    Attributes
    ----------
    has_points : bool
        Whether its scores are a sum of points by party. Such a head is fitted only once the parties
        are frozen, and its defence must not let one party's block change another's.
    links : list
        Those that `fit` chooses from. Until then, and afterwards, the first is in use.
    """

    has_points: ClassVar[bool] = False
    module: nn.Module

    def __init__(self, plan: HeadPlan, like: Tensor) -> None:
        self.task, self.links = plan.task, [Link()]

    @property
    def link(self) -> Link:
        """What turns a regression's scores into values. For classes it changes nothing."""
        return self.links[0]

    def fit(self, train: Examples, validation: Examples, generator: torch.Generator) -> None:
        """Fit the module under each of `links`, and keep the best on the validation rows."""
        if len(self.links) == 1:
            return self._fit(train, validation, generator)
        start, fits = copy.deepcopy(self.module.state_dict()), []
        rows = validation if len(validation.targets) else train
        for link in self.links:
            self.links = [link]
            self.module.load_state_dict(start)
            self._fit(train, validation, generator)
            assert rows.mask is not None
            with torch.no_grad():
                nobody = torch.zeros_like(rows.mask[:, 0])
                values = self.scores(rows.features, rows.mask, nobody, rows.targets[0])
            misfit = link.misfit(values, rows.targets, rows.weights)
            fits.append((misfit, copy.deepcopy(self.state_dict())))
        return self.load_state_dict(min(fits, key=lambda fit: fit[0])[1])

    @abstractmethod
    def _fit(self, train: Examples, validation: Examples, generator: torch.Generator) -> None:
        """Fit the module under `link`, so that the values of an amount add up to its total."""

    @abstractmethod
    def calibrate(self, known: Examples, is_validation: Tensor) -> Tensor | None:
        """Correct the probabilities if the validation rows show a need, by this slope and shift."""

    @abstractmethod
    def scores(self, features: Tensor, mask: Tensor, nobody: Tensor, baseline: Tensor) -> Tensor:
        """Return ``[rows, outputs]``. A row that `nobody` holds may be given the `baseline`."""

    @property
    def base(self) -> Tensor:
        """``[scores]``: what the parties' points are added to."""
        return torch.zeros(score_count(self.task))

    def points(self, features: Tensor, mask: Tensor) -> Tensor | None:
        """Return each party's points ``[rows, parties, scores]``, if the link takes their sum."""
        return None

    def interval(
        self, features: Tensor, mask: Tensor, scores: Tensor, free: list[bool], liars: int
    ) -> Interval | None:
        """Return the exact range of `scores` when `liars` of the `free` parties send anything."""
        return None

    def state_dict(self) -> dict[str, Tensor]:
        """Return the module's weights under ``head/``, any link and any calibration."""
        link = {"link": self.link.state()} if self.link.zeros else {}
        return storage.nest("head", self.module.state_dict()) | link

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""
        self.module.load_state_dict(storage.unnest("head", state))
        self.module.requires_grad_(False).eval()
        self.links = [Link.from_state(state["link"]) if "link" in state else Link()]
