"""RVFR's Stages 2 and 3 as the default defence runs them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flwr_vfl.recovery.search import SearchPurifier
from flwr_vfl.strategies.defenses.fitted import FittedHook
from flwr_vfl.strategies.hooks import Blocks, HookContext, join, split_like

_FALSE_ALARMS = 0.02
_PRACTICE_SHARE = 0.2


class SearchPurification(FittedHook):
    """Bound every block, drop those that the evidence speaks against, and fill them in.

    Parameters
    ----------
    liars : int
        The most blocks to drop from a row.
    """

    def __init__(self, liars: int = 1) -> None:
        super().__init__()
        self.liars = liars

    def build(self, widths: Sequence[int], suspect: Sequence[bool], outputs: int) -> nn.Module:
        """Create the purifier."""
        self.purifier = SearchPurifier(widths, suspect, self.liars)
        return self.purifier

    def fit(self, embeddings: Blocks, context: HookContext) -> None:
        """Fit the autoencoder on the training rows, and its thresholds on the validation rows."""
        joined, strata = self.begin_fit(embeddings, context)
        self.purifier.fit(
            *self._views(joined, context.mask),
            held_out=context.is_validation,
            strata=strata,
            false_alarms=_FALSE_ALARMS,
            generator=context.generator,
        )
        self.purifier.requires_grad_(False)

    def before_head(self, embeddings: Blocks, context: HookContext) -> Blocks:
        """Return the purified features, and name the parties whose blocks were dropped."""
        joined = join(embeddings)
        bounded, exact, mask = self._views(joined, context.mask)
        # Nothing can predict a row's only block, so only its size speaks against it.
        doubtful = (mask.sum(1, keepdim=True) > 1) | ~self.scaler.within_radius(joined)
        dropped = self.purifier.find(bounded, exact, mask) & doubtful
        context.mask, context.suspects = mask & ~dropped, context.suspects | dropped
        kept = context.mask & ~_practice(context) if context.phase == "fit" else context.mask
        return split_like(self.purifier.fill(bounded, kept), embeddings)

    def evidence(self, embeddings: Blocks, mask: Tensor) -> Tensor:
        """Return the evidence ``[rows, parties]`` against each block. Above 1 is an alarm."""
        return self.purifier.evidence(*self._views(join(embeddings), mask))

    def _views(self, joined: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        self.place(joined)
        return self.scaler(joined, mask), self.scaler.standardise(joined, mask), mask


def _practice(context: HookContext) -> Tensor:
    """Choose a block to fill in on some training rows, so that the head learns to do without."""
    rows, parties = context.mask.shape
    chosen = torch.randint(parties, (rows, 1), generator=context.generator) == torch.arange(parties)
    chosen &= torch.rand(rows, 1, generator=context.generator) < _PRACTICE_SHARE
    spare = (context.mask.sum(1) > 1) & ~context.is_validation
    return chosen.to(context.device) & spare[:, None]
