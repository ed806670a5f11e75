"""RVFR's Stage 2 with a masked autoencoder: learn to predict each block from the others.

A block counts as anomalous when its error, as predicted from the other blocks, exceeds a threshold
that is calibrated on clean rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flwr_vfl.defenses.numerical.alarms import Alarms
from flwr_vfl.defenses.numerical.blocks import block_norms, expand_mask
from flwr_vfl.defenses.numerical.masked import MaskedAutoencoder
from flwr_vfl.defenses.numerical.scaling import quantile

_MOST_ROWS = 30_000
_FEWEST_STEPS, _MOST_STEPS = 100, 400
MOST_PASSES = 8
_CHUNK = 8192
_STACKED_ROWS = 256


class MaskedSubspace(nn.Module):
    """Measures how anomalous each block is, and predicts blocks from the others.

    Methods take the embeddings twice, both ``[n, D]`` and standardised. `bounded` is clipped, and
    is the autoencoder's input. `exact` is not clipped, and the predictions are compared with it, so
    that an oversized block has a large error.

    Parameters
    ----------
    suspect : sequence of bool
        Which parties may be dropped at all.
    """

    whitening: Tensor

    def __init__(self, widths: Sequence[int], suspect: Sequence[bool]) -> None:
        super().__init__()
        self.widths = list(widths)
        self.autoencoder = MaskedAutoencoder(widths)
        self.alarms = Alarms(suspect)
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
            The share of clean rows on which some party may be named.
        """
        rows = sample_rows(~held_out, strata, generator)
        calibration = sample_rows(held_out, strata, generator) if held_out.any() else rows
        fitted = bounded[rows]
        both = torch.cat([calibration, rows])
        fresh = torch.arange(len(both), device=both.device) < len(calibration)
        steps = min(_MOST_STEPS, max(_FEWEST_STEPS, len(rows) // 20))

        def hide(present: Tensor) -> Tensor:
            draws = torch.rand(present.shape, generator=generator).to(present.device)
            return present & (draws > min(0.4, 1.5 / len(self.widths)))

        def misfits(chosen: Tensor, shown: Tensor) -> Tensor:
            return self._misfits(bounded[both[chosen]], exact[both[chosen]], shown)

        def fit_on(clean: Tensor, learning_rate: float) -> Tensor:
            self.autoencoder.fit(fitted, clean, hide, generator, steps, learning_rate)
            residual = self.left_out(fitted, exact[rows], mask[rows])
            self._whiten(residual, clean)
            self.alarms.calibrate(misfits, mask[both], strata[both], fresh, false_alarms, generator)
            return self.evidence_of(residual, mask[rows])

        evidence = fit_on(mask[rows], 6e-3)
        fit_on(mask[rows] & (evidence <= 1), 3e-3)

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

    def evidence_of(self, residual: Tensor, mask: Tensor) -> Tensor:
        """Return the `evidence` ``[n, M]`` of rows whose `left_out` is `residual` ``[n, D]``."""
        misfits = block_norms(residual @ self.whitening, self.widths)
        return misfits * mask / self.alarms.for_rows(mask)

    def evidence_without(
        self, bounded: Tensor, exact: Tensor, mask: Tensor, liars: Tensor
    ) -> Tensor:
        """Return the `evidence` ``[n, M]`` that the parties other than `liars` ``[M]`` give."""
        shown = mask & ~liars.to(mask.device)
        return self._misfits(bounded, exact, shown) * mask / self.alarms.given(shown)

    def left_out(self, bounded: Tensor, exact: Tensor, mask: Tensor) -> Tensor:
        """Return each block minus its prediction from the others, ``[n, D]``.

        With many parties, several are left out in one pass, so the cost stays linear.
        """
        passes = min(len(self.widths), MOST_PASSES)
        turns = torch.arange(len(self.widths), device=mask.device) % passes
        hidden = (turns == torch.arange(passes, device=mask.device)[:, None])[:, None]
        columns = expand_mask(hidden.to(bounded.dtype), self.widths)
        parts = zip(bounded.split(_STACKED_ROWS), mask.split(_STACKED_ROWS), strict=True)
        guesses = [
            (self.autoencoder(rows, shown & ~hidden) * columns).sum(0) for rows, shown in parts
        ]
        return exact - torch.cat(guesses)

    def _misfits(self, bounded: Tensor, exact: Tensor, shown: Tensor) -> Tensor:
        return block_norms(self.left_out(bounded, exact, shown) @ self.whitening, self.widths)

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
