"""RVFR's Stage 1 (section 4.2 of the paper)."""

from collections.abc import Sequence
from dataclasses import dataclass

from flwr_vfl.hooks.server import Hook


@dataclass
class Quarantine(Hook):
    """Train each party under a temporary head of its own, so none can influence another."""

    def teams(self, parties: Sequence[str]) -> list[list[str]]:
        """Return one team per party."""
        return [[party] for party in parties]
