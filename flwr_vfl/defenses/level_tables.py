"""Hold each party to the few values that it sent in training, so that all can be tried."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from flwr_vfl.hooks.server import Blocks, masked
from flwr_vfl.models.levels import fit_levels, nearest_level
from flwr_vfl.store import storage

# Levels travel unrounded. This allows for another precision on one side, relative to their size.
_ROUNDING = 1e-5
# A party that keeps to its levels on fewer of its rows than this has no table of its own.
_LEAST_KEPT = 0.5
_ROOM_FOR_NOISE, _COVERED = 2.0, 0.99


@dataclass
class LevelTables:
    """The levels of the parties that declared any.

    Attributes
    ----------
    values : dict
        By party, ``[levels, width]``.
    tolerances : dict
        By party, the distance from the nearest level beyond which a block is a lie.
    strays : dict
        By party, how many of the fitted rows were not exactly one of its levels.
    """

    values: dict[str, Tensor] = field(default_factory=dict)
    tolerances: dict[str, Tensor] = field(default_factory=dict)
    strays: dict[str, Tensor] = field(default_factory=dict)

    def fit(self, blocks: Blocks, mask: Tensor, counts: Mapping[str, int]) -> Self:
        """Take each party's commonest values as its levels, as many as it declared in `counts`.

        If a hook of the party's blurred most rows, they are cut into that many levels here. A table
        that is already there stays, since only the rows that its party trained on show every level.
        """
        for (party, block), held in zip(blocks.items(), mask.T, strict=True):
            if party in self.values or party not in counts or not held.any():
                continue
            rows = block[held]
            first, which = distinct_rows(rows)
            times, commonest = which.bincount().sort(descending=True, stable=True)
            values, kept = rows[first[commonest[: counts[party]]]], times[: counts[party]].sum()
            tolerance = _ROUNDING * values.norm(dim=1).median()
            if kept < _LEAST_KEPT * len(rows):
                values = fit_levels(rows, counts[party])
                errors = (rows - values[nearest_level(rows, values)]).norm(dim=1).sort().values
                tolerance = _ROOM_FOR_NOISE * errors[int(_COVERED * len(rows))]
            self.values[party], self.tolerances[party] = values, tolerance
            self.strays[party] = len(rows) - kept
        return self

    def of(self, parties: Collection[str]) -> Self:
        """Return the tables of these parties alone."""
        kept = ({p: v for p, v in part.items() if p in parties} for part in vars(self).values())
        return type(self)(*kept)

    def hold(self, blocks: Blocks, mask: Tensor, trusted: Sequence[str]) -> tuple[Blocks, Tensor]:
        """Return each untrusted block as its level, and the mask without those far from all."""
        held, mask = dict(blocks), mask.clone()
        for column, (party, block) in enumerate(blocks.items()):
            if party in self.values and party not in trusted:
                held[party] = self.nearest(party, block)
                mask[:, column] &= (held[party] - block).norm(dim=1) <= self.tolerances[party]
        return masked(held, mask), mask

    def nearest(self, party: str, rows: Tensor) -> Tensor:
        """Return the party's nearest level to each of `rows` ``[n, width]``."""
        values = self.values[party].to(rows)
        return values[nearest_level(rows, values)]

    def notes(self) -> list[str]:
        """Return a warning for each party that sent more values in training than it declared."""
        return [
            f"Warning: '{party}' sent values beyond the levels that it declared, in {int(count):,} "
            "training and validation rows. Either it lies, or a hook of its own changes what it "
            'releases. With such a hook it should set levels = "off".'
            for party, count in self.strays.items()
            if count
        ]

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tables under ``levels/``."""
        state: dict[str, Tensor] = {}
        for name, by_party in vars(self).items():
            state |= storage.nest(f"levels/{name}", by_party)
        return state

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> Self:
        """Return the tables that `state_dict` stored. A model without levels has none."""
        return cls(**{name: storage.unnest(f"levels/{name}", state) for name in vars(cls())})


def distinct_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the position of one of each kind of `rows` ``[n, width]``, and each row's kind."""
    values = np.ascontiguousarray(rows.cpu().numpy() + 0.0)  # Adding zero turns -0.0 into 0.0.
    # As one string of bytes a row, which sorts many times faster than ``unique(dim=0)``.
    whole = values[:, 0] if values.shape[1] == 1 else values.view(f"V{values[:1].nbytes}")[:, 0]
    _, first, which = np.unique(whole, return_index=True, return_inverse=True)
    return torch.from_numpy(first).to(rows.device), torch.from_numpy(which).to(rows.device)
