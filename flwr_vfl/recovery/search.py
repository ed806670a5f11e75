"""RVFR's Stages 2 and 3 by search: Eq. 13 itself, in place of its relaxation Eq. 14.

Eq. 13 asks for the fewest blocks whose removal leaves the rest on the learned subspace. A block
counts as anomalous when its error, as predicted from the other blocks, exceeds a threshold that is
calibrated on clean rows.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flwr_vfl.recovery.alarms import Alarms
from flwr_vfl.recovery.blocks import block_norms, expand_mask
from flwr_vfl.recovery.consensus import seat_sets
from flwr_vfl.recovery.masked import MaskedAutoencoder
from flwr_vfl.recovery.scaling import quantile

_MOST_ROWS = 30_000
_MOST_SETS = 32
_MOST_PASSES = 8
_CHUNK = 8192
_STACKED_ROWS = 256


class SearchPurifier(nn.Module):
    """Finds the anomalous blocks, and replaces them with predictions from the others.

    Methods take the embeddings twice, both ``[n, D]`` and standardised. `bounded` is clipped, and
    is the autoencoder's input. `exact` is not clipped, and the predictions are compared with it, so
    that an oversized block has a large error.

    Parameters
    ----------
    suspect : sequence of bool
        True for each untrusted party. Only those can be dropped.
    liars : int
        The most blocks to drop from a row.
    lone_level : bool
        As for `Alarms`. It is false only for models stored in format 1.
    """

    whitening: Tensor

    def __init__(
        self, widths: Sequence[int], suspect: Sequence[bool], liars: int, lone_level: bool = True
    ) -> None:
        super().__init__()
        self.widths, self.liars = list(widths), liars
        self.candidates = [party for party, may_lie in enumerate(suspect) if may_lie]
        self.autoencoder = MaskedAutoencoder(widths)
        self.alarms = Alarms(suspect, lone_level)
        self.liar_sets = seat_sets(suspect, liars, liars)
        self.register_buffer("whitening", torch.eye(sum(widths)))

    @torch.no_grad()
    def fit(
        self,
        bounded: Tensor,
        exact: Tensor,
        mask: Tensor,
        *,
        held_out: Tensor,
        strata: Tensor,
        false_alarms: float,
        generator: torch.Generator,
    ) -> None:
        """Alternate, as for Eq. 9, between fitting the subspace and setting outliers aside.

        Parameters
        ----------
        held_out : Tensor
            ``[n]``, true for the rows that calibrate the thresholds and are not fitted.
        strata : Tensor
            ``[n]``. Thresholds cover at least 90% of every stratum, however rare it is.
        false_alarms : float
            The false-positive rate: the share of clean rows on which any party may be flagged.
        """
        rows = sample_rows(~held_out, strata, generator)
        calibration = sample_rows(held_out, strata, generator) if held_out.any() else rows
        fitted = bounded[rows]
        both = torch.cat([calibration, rows])
        fresh = torch.arange(len(both), device=both.device) < len(calibration)
        steps = min(400, max(100, len(rows) // 20))

        def hide(present: Tensor) -> Tensor:
            draws = torch.rand(present.shape, generator=generator).to(present.device)
            return present & (draws > min(0.4, 1.5 / len(self.widths)))

        def misfits(chosen: Tensor, shown: Tensor) -> Tensor:
            return self._misfits(bounded[both[chosen]], exact[both[chosen]], shown)

        def fit_on(clean: Tensor, learning_rate: float) -> None:
            self.autoencoder.fit(fitted, clean, hide, generator, steps, learning_rate)
            self._whiten(self._left_out(fitted, exact[rows], mask[rows]), clean)
            self.alarms.calibrate(misfits, mask[both], strata[both], fresh, false_alarms, generator)

        fit_on(mask[rows], 6e-3)
        fit_on(mask[rows] & (self.evidence(fitted, exact[rows], mask[rows]) <= 1), 3e-3)

    @torch.no_grad()
    def find(self, bounded: Tensor, exact: Tensor, mask: Tensor) -> Tensor:
        """Return ``[n, M]``, true for the blocks to drop."""
        chunks = zip(*(part.split(_CHUNK) for part in (bounded, exact, mask)), strict=True)
        return torch.cat([self._find(*chunk) for chunk in chunks])

    def fill(self, bounded: Tensor, kept: Tensor) -> Tensor:
        """Return `bounded` with every block that is not `kept` predicted from those that are."""
        rows = (~kept.all(1)).nonzero()[:, 0]
        filled = bounded.clone()
        for part in rows.split(_CHUNK):
            guess = self.autoencoder(bounded[part], kept[part])
            filled[part] = torch.where(expand_mask(kept[part], self.widths), bounded[part], guess)
        return filled

    def evidence(
        self, bounded: Tensor, exact: Tensor, mask: Tensor, dropped: Tensor | None = None
    ) -> Tensor:
        """Return ``[n, M]``: each block's error divided by its threshold. Above 1 is anomalous.

        Blocks that are `dropped` are hidden, but do not count as absent when the thresholds are
        chosen. Otherwise dropping one malicious party would raise the threshold of another.
        """
        kept = mask if dropped is None else mask & ~dropped
        return self._misfits(bounded, exact, kept) * kept / self.alarms.for_rows(mask)

    def evidence_without(
        self, bounded: Tensor, exact: Tensor, mask: Tensor, liars: Tensor
    ) -> Tensor:
        """Return the `evidence` ``[n, M]`` that the parties other than `liars` ``[M]`` give."""
        shown = mask & ~liars.to(mask.device)
        return self._misfits(bounded, exact, shown) * mask / self.alarms.given(shown)

    def corroborated_evidence(self, bounded: Tensor, exact: Tensor, mask: Tensor) -> Tensor:
        """Return ``[n, M]``: the lowest `evidence_without` over all possible sets of liars.

        One of those sets contains all the true liars, so they cannot raise an honest party's value.
        """
        each = [self.evidence_without(bounded, exact, mask, liars) for liars in self.liar_sets]
        return torch.stack(each).amin(0)

    def _find(self, bounded: Tensor, exact: Tensor, mask: Tensor) -> Tensor:
        dropped = torch.zeros_like(mask)
        rows = (self.evidence(bounded, exact, mask).amax(1) > 1).nonzero()[:, 0]
        if len(rows) and self.liars:
            sets = sum(math.comb(len(self.candidates), k + 1) for k in range(self.liars))
            few = sets <= _MOST_SETS and len(self.widths) <= _MOST_PASSES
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
                misfit = self.evidence(bounded, exact, mask, dropped).amax(1)
                cost = torch.where(misfit <= 1, size + misfit / 2, self.liars + misfit)
                better = (cost < lowest) & (mask | ~dropped).all(1)
                best[better], lowest[better] = dropped[better], cost[better]
        return best

    def _drop_greedily(self, bounded: Tensor, exact: Tensor, mask: Tensor) -> Tensor:
        dropped = torch.zeros_like(mask)
        for _ in range(self.liars):
            worst, party = self.evidence(bounded, exact, mask, dropped).max(1)
            dropped[(worst > 1).nonzero()[:, 0], party[worst > 1]] = True
        return dropped

    def _left_out(self, bounded: Tensor, exact: Tensor, mask: Tensor) -> Tensor:
        """Return each block minus its prediction from the others, ``[n, D]``.

        With many parties, several are left out in one pass, so the cost stays linear.
        """
        passes = min(len(self.widths), _MOST_PASSES)
        turns = torch.arange(len(self.widths), device=mask.device) % passes
        hidden = (turns == torch.arange(passes, device=mask.device)[:, None])[:, None]
        columns = expand_mask(hidden.to(bounded.dtype), self.widths)
        parts = zip(bounded.split(_STACKED_ROWS), mask.split(_STACKED_ROWS), strict=True)
        guesses = [
            (self.autoencoder(rows, shown & ~hidden) * columns).sum(0) for rows, shown in parts
        ]
        return exact - torch.cat(guesses)

    def _misfits(self, bounded: Tensor, exact: Tensor, shown: Tensor) -> Tensor:
        return block_norms(self._left_out(bounded, exact, shown) @ self.whitening, self.widths)

    def _whiten(self, residual: Tensor, mask: Tensor) -> None:
        # Honest residuals have little variance in most directions, and forged ones seldom do.
        matrices = []
        for party, block in enumerate(residual.split(self.widths, 1)):
            rows = block[mask[:, party]].double()
            if len(rows):
                rows = rows[rows.norm(dim=1) <= quantile(rows.norm(dim=1), 0.97)]
            variances, axes = torch.linalg.eigh(rows.T @ rows / max(1, len(rows)))
            matrices.append(axes / (variances + 0.01 * variances.mean() + 1e-9).sqrt())
        self.whitening.copy_(torch.block_diag(*matrices))


def sample_rows(chosen: Tensor, strata: Tensor, generator: torch.Generator) -> Tensor:
    """Return a bounded random sample of the `chosen` rows that keeps rare strata whole."""
    rows = chosen.nonzero()[:, 0]
    rare = torch.bincount(strata[rows])[strata[rows]] <= 200
    draws = torch.rand(len(rows), generator=generator).to(rows.device)
    return rows[rare | (draws * len(rows) < _MOST_ROWS)]
