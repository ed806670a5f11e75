"""Name a party whose embedding lies far outside all that it sent in training."""

from collections.abc import Mapping

import torch
from torch import Tensor

from flwr_vfl.defenses.arguments import checked
from flwr_vfl.defenses.numerical.envelope import Envelope
from flwr_vfl.hooks.server import Blocks, Hook, HookContext, join, masked, widths_of


@checked
class RangeCheck(Hook):
    """Treat an untrusted party's outlying embedding as absent, on that party's own evidence alone.

    It is the part of `Purification` that leaves an additive head's certificates exact. For the
    same reason it accepts any row whose every number lies within that number's training range.
    """

    is_blockwise = True

    def __post_init__(self) -> None:
        self._envelope: Envelope | None = None

    def fit(self, embeddings: Blocks, context: HookContext) -> None:
        """Learn each party's envelope from its training rows."""
        joined, train = join(embeddings), ~context.is_validation
        self._envelope = Envelope(widths_of(embeddings)).to(joined)
        self._envelope.fit(joined[train], context.mask[train])
        self._envelope.accept_extremes(joined[train])

    def before_head(self, embeddings: Blocks, context: HookContext) -> Blocks:
        """Return the embeddings without those outside their envelopes."""
        if self._envelope is not None:
            joined = join(embeddings).detach()
            untrusted = torch.tensor([party not in context.trusted for party in context.parties])
            outside = self._envelope.to(joined).outside(joined)
            context.drop(outside & context.mask & untrusted.to(context.device))
        return masked(embeddings, context.mask)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the envelopes."""
        if self._envelope is None:
            return {}
        return {"widths": torch.tensor(self._envelope.widths), **self._envelope.state_dict()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""
        weights = dict(state)
        self._envelope = Envelope(weights.pop("widths").tolist())
        self._envelope.load_state_dict(weights, assign=True)
