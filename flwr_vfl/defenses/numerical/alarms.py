"""Thresholds on the error with which a block is predicted from the other parties' blocks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from flwr_vfl.defenses.numerical.scaling import (
    ENOUGH_FOR_A_STRATUM,
    is_rare,
    largest_quantile,
    quantile,
)

_UNSEEN_MARGIN = 2.0
_ENOUGH_ROWS = 100
# Caps a threshold at this multiple of the 90% quantile. In a table, 1% of honest rows can have
# errors so large that a threshold above them would miss even a crude attack.
_LONGEST_TAIL = 4.0
# Thresholds are higher in rows that lack a party, where a false alarm leaves few blocks.
_ABSENCE_MARGIN = 1.25


class Alarms(nn.Module):
    """Error thresholds ``[levels, M]``, by the number of absent parties and by party.

    A block is harder to predict from fewer parties, so each *level* of absence has its own
    thresholds. They are infinite for a trusted party, which `suspect` marks as false.

    The levels are 0, 1, 2, 4, ... absent parties, all but two, and all but one. A row takes the
    first level that covers its absences.
    """

    thresholds: Tensor

    def __init__(self, suspect: Sequence[bool]) -> None:
        super().__init__()
        most = max(0, len(suspect) - 2)
        self._suspect = list(suspect)
        levels = {0, most, *(2**power for power in range(most.bit_length()))}
        self._levels = sorted(levels | {len(suspect) - 1})
        self.absence_margin = _ABSENCE_MARGIN if len(self._levels) > 1 else 1.0
        self.register_buffer("thresholds", torch.full((len(self._levels), len(suspect)), torch.inf))

    def for_rows(self, mask: Tensor) -> Tensor:
        """Return the thresholds ``[n, M]`` of rows whose present blocks are `mask`."""
        return self.given(mask) * torch.where(mask.all(1, keepdim=True), 1, self.absence_margin)

    def given(self, shown: Tensor) -> Tensor:
        """Return each block's threshold ``[n, M]`` when it is predicted from the blocks `shown`."""
        others_absent = (~shown).sum(1, keepdim=True) - (~shown).long()
        bounds = torch.tensor(self._levels[:-1], dtype=torch.long, device=shown.device)
        return self.thresholds.gather(0, torch.bucketize(others_absent, bounds))

    def calibrate(
        self,
        misfits: Callable[[Tensor, Tensor], Tensor],
        mask: Tensor,
        strata: Tensor,
        fresh: Tensor,
        false_alarms: float,
        generator: torch.Generator,
    ) -> None:
        """Set each level's thresholds from clean rows, with that many random blocks hidden.

        Parameters
        ----------
        misfits : callable
            Maps row numbers ``[k]`` and a mask ``[k, M]`` of visible blocks to errors ``[k, M]``.
        fresh : Tensor
            ``[n]``, true for the rows that the predictor was not fitted on.
        false_alarms : float
            The false-positive rate: the share of clean rows on which any party may be flagged.
        """
        # A party without fresh rows is calibrated on its training rows. Otherwise it could
        # disable its threshold by withholding the fresh ones.
        counted = mask & (fresh[:, None] | ~mask[fresh].any(0))
        # A stratum with too few fresh rows uses its training rows as well. The autoencoder has
        # memorised those of a rare stratum, so their errors are scaled up.
        counts = torch.bincount(strata[fresh], minlength=int(strata.max()) + 1)
        judged = counted | (mask & (counts < ENOUGH_FOR_A_STRATUM)[strata, None])
        margins = torch.where(~fresh & is_rare(counts)[strata], _UNSEEN_MARGIN, 1)[:, None]
        rows = judged.any(1).nonzero()[:, 0]
        mask, strata, counted, judged = mask[rows], strata[rows], counted[rows], judged[rows]

        draws = torch.rand(mask.shape, generator=generator).to(mask.device)
        leaving_order = draws.where(mask, -1).argsort(1).argsort(1)
        enough = (counted.sum(0) / 2).clamp(1, _ENOUGH_ROWS)
        confidence = 1 - false_alarms / max(1, sum(self._suspect))
        # Start from the level with the most absences, which covers all rows. It gives a threshold
        # even to a party that shares few rows with the others.
        for level, absent in reversed(list(enumerate(self._levels))):
            scores = margins[rows] * misfits(rows, mask & (leaving_order >= absent))
            covered = (~mask).sum(1) <= absent
            for party in (party for party, may_lie in enumerate(self._suspect) if may_lie):
                own, wider = counted[:, party] & covered, judged[:, party] & covered
                # Where few rows are this complete, the looser threshold of the level above stays.
                if own.sum() >= enough[party]:
                    overall = quantile(scores[own, party], confidence)
                    bulk = largest_quantile(scores[wider, party], strata[wider], 0.9)
                    threshold = overall.clamp(bulk, _LONGEST_TAIL * bulk)
                    self.thresholds[: level + 1, party] = threshold + 1e-6
