"""Name a party whose embedding lies far outside all that it sent in training."""

from collections.abc import Mapping

import torch
from torch import Tensor

from flwr_vfl.defenses.arguments import checked
from flwr_vfl.hooks.server import Blocks, Hook, HookContext, join, masked, widths_of
from flwr_vfl.recovery.blocks import block_norms
from flwr_vfl.recovery.envelope import Envelope


@checked
class RangeCheck(Hook):
    """Treat an untrusted party's outlying embedding as absent, on that party's own evidence alone.

    It is the part of `Purification` that leaves an additive head's certificates exact. For the
    same reason it accepts any row whose every number lies within that number's training range.
    """

    is_blockwise = True

    def __post_init__(self) -> None:
        self._envelope: Envelope | None = None
        self._extremes = torch.zeros(2, 0)

    def fit(self, embeddings: Blocks, context: HookContext) -> None:
        """Learn each party's envelope from its training rows."""
        joined, train = join(embeddings), ~context.is_validation
        self._envelope = Envelope(widths_of(embeddings)).to(joined)
        self._envelope.fit(joined[train], context.mask[train])
        self._extremes = torch.stack(joined[train].aminmax(dim=0))

    def before_head(self, embeddings: Blocks, context: HookContext) -> Blocks:
        """Return the embeddings without those outside their envelopes."""
        if self._envelope is not None:
            joined = join(embeddings).detach()
            untrusted = torch.tensor([party not in context.trusted for party in context.parties])
            excess = joined - joined.clamp(*self._extremes.to(joined))
            outside = self._envelope.to(joined)(joined) > 1
            outside &= block_norms(excess, self._envelope.widths) > 0
            context.drop(outside & context.mask & untrusted.to(context.device))
        return masked(embeddings, context.mask)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the envelopes."""
        if self._envelope is None:
            return {}
        own = {"widths": torch.tensor(self._envelope.widths), "extremes": self._extremes}
        return own | self._envelope.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""
        weights = dict(state)
        self._extremes = weights.pop("extremes")
        self._envelope = Envelope(weights.pop("widths").tolist())
        self._envelope.load_state_dict(weights, assign=True)
