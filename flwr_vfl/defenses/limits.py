"""Each party's envelope, and whether the purification may drop it on others' evidence."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flwr_vfl.defenses.checkability import find_uncheckable
from flwr_vfl.defenses.numerical.blocks import expand_mask
from flwr_vfl.defenses.numerical.envelope import Envelope
from flwr_vfl.defenses.numerical.search import BlockSearch
from flwr_vfl.defenses.recovery import AutoencoderRecovery
from flwr_vfl.heads.head import feature_scale
from flwr_vfl.hooks.server import HookContext

_CRUDE_FACTOR, _MOST_MISSED = 100, 0.1


class PartyLimits(nn.Module):
    """Each party's envelope, and whether the others can check it.

    Attributes
    ----------
    checkable : Tensor
        ``[M]``, true for the parties that the others can check.
    gains : Tensor
        ``[D]``, the factors that turn standardised embeddings into the head's features.
    """

    checkable: Tensor
    gains: Tensor

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.widths, self.envelope = list(widths), Envelope(widths)
        self.register_buffer("checkable", torch.zeros(len(widths), dtype=torch.bool))
        self.register_buffer("gains", torch.ones(sum(widths)))

    def fit(
        self,
        joined: Tensor,
        recovery: AutoencoderRecovery,
        search: BlockSearch,
        context: HookContext,
    ) -> None:
        """Fit on the embeddings ``[rows, D]``, and leave the findings in `context`."""
        mask, train = context.mask, ~context.is_validation
        assert context.targets is not None
        values = context.targets[train, 0] if context.task.is_regression else None
        self.envelope.fit(joined[train], mask[train], values)
        blocks = zip(joined[train].split(self.widths, 1), mask[train].T, strict=True)
        scales = [feature_scale(block[held], context.task) for block, held in blocks]
        gains = recovery.scaler.spread / torch.cat(scales)
        with torch.enable_grad():
            reasons = find_uncheckable(search, *recovery.standardise(joined, mask), gains, context)
        untrusted = [party for party in context.parties if party not in context.trusted]
        if not search.liars:
            reasons = dict.fromkeys(untrusted, "liars is 0")
        context.findings["not_checked"] = reasons
        if not context.has_intervals:  # Levels catch a scaled score, however wide the envelope.
            context.notes += self._too_wide(joined[context.is_validation], context)
        checkable = [party in untrusted and party not in reasons for party in context.parties]
        self.checkable.copy_(torch.tensor(checkable))
        if context.task.kind != "binary":
            # Poisoned rows could inflate the plain scale of a block that is bounded anyway.
            gains = gains.masked_fill(expand_mask(self.checkable, self.widths), 1)
        self.gains.copy_(gains)

    def _too_wide(self, held_out: Tensor, context: HookContext) -> list[str]:
        """Return a warning for each party whose envelope would let a crude lie pass."""
        held = context.mask[context.is_validation]
        missed = ((self.envelope(_CRUDE_FACTOR * held_out) <= 1) & held).sum(0) / held.sum(0)
        return [
            f"Warning: some of the training embeddings of '{party}' are so large that a lie of "
            f"{_CRUDE_FACTOR} times the usual size would pass on {share:.0%} of its rows. Ask it "
            "to check its data for extreme values, and train again."
            for party, share in zip(context.parties, missed.tolist(), strict=True)
            if share > _MOST_MISSED and party in context.findings["not_checked"]
        ]
