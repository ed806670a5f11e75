"""How badly the others may predict an honest block, by how many of them are absent."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from flwr_vfl.recovery.scaling import ENOUGH_FOR_A_STRATUM, is_rare, largest_quantile, quantile

_UNSEEN_MARGIN = 2.0
_ENOUGH_ROWS = 100
# In a table, a percent of honest rows may lie so far out that a crude lie could hide among them.
_LONGEST_TAIL = 4.0
# With a party absent already, a false alarm leaves little to predict from.
_ABSENCE_MARGIN = 1.25


class Alarms(nn.Module):
    """A threshold for each party that may lie, and each *level* of absence.

    The levels are 0, 1, 2, 4, ... absent parties, up to all but two, and with `lone_level` all but
    one. A row takes the first level that covers its absences, or else the last.
    """

    thresholds: Tensor

    def __init__(self, suspect: Sequence[bool], lone_level: bool) -> None:
        super().__init__()
        most = max(0, len(suspect) - 2)
        self._suspect = list(suspect)
        levels = {0, most, *(2**power for power in range(most.bit_length()))}
        self._levels = sorted(levels | {len(suspect) - 1} if lone_level else levels)
        self.register_buffer("thresholds", torch.full((len(self._levels), len(suspect)), torch.inf))

    def for_rows(self, mask: Tensor) -> Tensor:
        """Return the thresholds ``[n, M]`` of rows whose present blocks are `mask`."""
        incomplete = ~mask.all(1, keepdim=True) & (len(self._levels) > 1)
        return self.given(mask) * torch.where(incomplete, _ABSENCE_MARGIN, 1)

    def given(self, shown: Tensor) -> Tensor:
        """Return the thresholds ``[n, M]`` for each block if predicted from the others `shown`."""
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
        """Set each level's thresholds on rows from which random blocks are hidden to reach it.

        Parameters
        ----------
        misfits : callable
            Given row numbers and their blocks to show, returns how badly each block is predicted.
        fresh : Tensor
            ``[n]``, true for the rows that the predictor was not fitted on.
        false_alarms : float
            The share of clean rows on which some party may be named.
        """
        # Or a party could switch its alarm off by withholding the fresh rows.
        counted = mask & (fresh[:, None] | ~mask[fresh].any(0))
        # A stratum with too few fresh rows is judged on its training rows as well. A rare one's
        # were memorised, and new ones will fit worse.
        counts = torch.bincount(strata[fresh], minlength=int(strata.max()) + 1)
        judged = counted | (mask & (counts < ENOUGH_FOR_A_STRATUM)[strata, None])
        margins = torch.where(~fresh & is_rare(counts)[strata], _UNSEEN_MARGIN, 1)[:, None]
        rows = judged.any(1).nonzero()[:, 0]
        mask, strata, counted, judged = mask[rows], strata[rows], counted[rows], judged[rows]

        draws = torch.rand(mask.shape, generator=generator).to(mask.device)
        leaving_order = draws.where(mask, -1).argsort(1).argsort(1)
        enough = (counted.sum(0) / 2).clamp(1, _ENOUGH_ROWS)
        confidence = 1 - false_alarms / max(1, sum(self._suspect))
        # The last level has every block alone. It serves a party that has too few rows in company.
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
