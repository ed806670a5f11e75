"""Which party holds which of the label holder's rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flwr_vfl.data.labels.splitting import TEST, TRAIN, VALIDATION


@dataclass(frozen=True)
class Overlap:
    """The result of the id matching. Rows are positions among the label holder's sorted ids.

    Attributes
    ----------
    split : Tensor
        ``[rows]``, the part of the split that each row is in.
    held : mapping
        For each party in the head's order, ``[rows]``: true where it holds the row.
    """

    split: Tensor
    held: Mapping[str, Tensor]

    @property
    def parties(self) -> list[str]:
        """Every block's name, in the head's order."""
        return list(self.held)

    def with_all_rows(self, party: str) -> "Overlap":
        """Return this with one more party, which holds every row."""
        return Overlap(
            self.split, {**self.held, party: torch.ones_like(self.split, dtype=torch.bool)}
        )

    def of(self, parties: Sequence[str], part: int) -> Tensor:
        """Return the rows of one part of the split that any of `parties` holds."""
        anyone = torch.stack([self.held[party] for party in parties]).any(0)
        return (anyone & (self.split == part)).nonzero()[:, 0]

    def in_order(self, parties: Sequence[str]) -> Tensor:
        """Return the training, then the validation, then the test rows that any of them holds."""
        return torch.cat([self.of(parties, part) for part in (TRAIN, VALIDATION, TEST)])

    def holders(self, parties: Sequence[str], rows: Tensor) -> Tensor:
        """Return ``[rows, parties]``, true where the party holds the row."""
        return torch.stack([self.held[party][rows] for party in parties], dim=1)
