"""RVFR's Stage 3 by search: Eq. 13 itself, in place of its relaxation Eq. 14.

Eq. 13 asks for the fewest blocks that, taken out, leave the rest on the learned subspace.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from flwr_vfl.defenses.numerical.consensus import group_sets
from flwr_vfl.defenses.numerical.subspace import MOST_PASSES, MaskedSubspace

_MOST_SETS = 32
_CHUNK = 8192


class BlockSearch:
    """Finds the blocks that are off `subspace`. Methods take embeddings as the subspace does.

    Parameters
    ----------
    suspect : sequence of bool
        Which parties may be dropped at all.
    liars : int
        The most blocks to drop from a row.
    """

    def __init__(self, subspace: MaskedSubspace, suspect: Sequence[bool], liars: int) -> None:
        self.subspace, self.liars = subspace, liars
        self.candidates = [party for party, may_lie in enumerate(suspect) if may_lie]
        self.liar_sets = group_sets(suspect, liars, liars)

    @torch.no_grad()
    def find(self, bounded: Tensor, exact: Tensor, mask: Tensor) -> Tensor:
        """Return ``[n, M]``, true for the blocks to drop."""
        chunks = zip(*(part.split(_CHUNK) for part in (bounded, exact, mask)), strict=True)
        return torch.cat([self._find(*chunk) for chunk in chunks])

    def corroborated_evidence(self, bounded: Tensor, exact: Tensor, mask: Tensor) -> Tensor:
        """Return ``[n, M]``: the lowest `evidence_without` over all possible sets of liars.

        One of those sets contains all the true liars, so they cannot raise an honest party's value.
        """
        each = [
            self.subspace.evidence_without(bounded, exact, mask, liars) for liars in self.liar_sets
        ]
        return torch.stack(each).amin(0)

    def _find(self, bounded: Tensor, exact: Tensor, mask: Tensor) -> Tensor:
        dropped = torch.zeros_like(mask)
        rows = (self.subspace.evidence(bounded, exact, mask).amax(1) > 1).nonzero()[:, 0]
        if len(rows) and self.liars:
            sets = sum(math.comb(len(self.candidates), k + 1) for k in range(self.liars))
            few = sets <= _MOST_SETS and len(self.subspace.widths) <= MOST_PASSES
            search = self._try_all_sets if few else self._drop_greedily
            dropped[rows] = search(bounded[rows], exact[rows], mask[rows])
        return dropped

    def _try_all_sets(self, bounded: Tensor, exact: Tensor, mask: Tensor) -> Tensor:
        """Return the smallest set whose removal leaves no anomaly, or else the lowest evidence."""
        best, lowest = torch.zeros_like(mask), bounded.new_full((len(mask),), torch.inf)
        for size in range(1, self.liars + 1):
            for parties in itertools.combinations(self.candidates, size):
                dropped = torch.zeros_like(mask)
                dropped[:, parties] = True
                misfit = self.subspace.evidence(bounded, exact, mask, dropped).amax(1)
                cost = torch.where(misfit <= 1, size + misfit / 2, self.liars + misfit)
                better = (cost < lowest) & (mask | ~dropped).all(1)
                best[better], lowest[better] = dropped[better], cost[better]
        return best

    def _drop_greedily(self, bounded: Tensor, exact: Tensor, mask: Tensor) -> Tensor:
        dropped = torch.zeros_like(mask)
        for _ in range(self.liars):
            worst, party = self.subspace.evidence(bounded, exact, mask, dropped).max(1)
            dropped[(worst > 1).nonzero()[:, 0], party[worst > 1]] = True
        return dropped
