"""The rise in loss that a defence's correction causes on held-out rows, stratum by stratum."""

from dataclasses import dataclass

import torch
from torch import Tensor

# As a share of the gap in loss between a model without features and the trained model.
TOLERATED_COST = 0.01
# A stratum needs this many held-out rows to show that it is not harmed.
_FEWEST_HELD_OUT = 5
_FEWEST_IN_ALL = 50


@dataclass(frozen=True)
class HeldOut:
    """Held-out rows by stratum: a class, or a regression's lower tail, middle or upper tail.

    Attributes
    ----------
    strata : Tensor
        ``[n]``, each row's stratum.
    required : Tensor
        The strata that the model could learn; see `required_strata`.
    """

    strata: Tensor
    required: Tensor

    def __getitem__(self, rows: Tensor) -> "HeldOut":
        return HeldOut(self.strata[rows], self.required)

    @property
    def is_enough(self) -> bool:
        """Whether there are enough rows, overall and in each stratum, to show a cost."""
        fewest = min(len(rows) for rows in self.members())
        return len(self.strata) >= _FEWEST_IN_ALL and fewest >= _FEWEST_HELD_OUT

    def members(self) -> list[Tensor]:
        """Return the row numbers of each required stratum."""
        return [(self.strata == stratum).nonzero()[:, 0] for stratum in self.required]

    def means(self, values: Tensor) -> Tensor:
        """Return the mean of `values` ``[n]`` in each required stratum."""
        return torch.stack([values[rows].mean() for rows in self.members()])


def is_small(costs: Tensor, allowed: float) -> bool:
    """Whether the strata's `costs` are at most `allowed` on average, and none ten times that."""
    allowed = max(0.0, allowed)
    return bool(costs.mean() <= allowed and costs.max() <= 10 * allowed)


def required_strata(strata: Tensor, is_multiclass: bool) -> Tensor:
    """Return the strata that must not be harmed: all but a multi-class task's tiniest classes."""
    values, counts = strata.unique(return_counts=True)
    learnable = counts >= _FEWEST_HELD_OUT
    required: Tensor = values[learnable] if is_multiclass and learnable.sum() > 1 else values
    return required
