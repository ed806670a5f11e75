"""A defence of one's own: ignore oversized embeddings, and let RVFR's autoencoder fill them in.

Run it with ``flwr run strategies/own_defense --federation-config num-supernodes=4``.
"""

from collections.abc import Mapping

import torch
from flwr.app import Context
from torch import Tensor

from flwr_vfl import Hook, HookContext, Job, simulated_party_app, simulated_server_app
from flwr_vfl.defenses import AutoencoderRecovery, Quarantine


class NormLimit(Hook):
    """Treat an embedding as absent if it is `factor` times as long as its party's in training."""

    def __init__(self, factor: float = 2.0) -> None:
        self.factor = factor
        self.limits: dict[str, Tensor] = {}

    def fit(self, embeddings: dict[str, Tensor], context: HookContext) -> None:
        """Find each party's limit, from the rows that it holds."""
        for (party, block), held in zip(embeddings.items(), context.mask.T, strict=True):
            self.limits[party] = self.factor * block[held].norm(dim=1).max()

    def on_embeddings(
        self, embeddings: dict[str, Tensor], context: HookContext
    ) -> dict[str, Tensor]:
        """Mask the embeddings above the limit, and name their parties."""
        if self.limits:
            long = torch.stack([b.norm(dim=1) > self.limits[p] for p, b in embeddings.items()], 1)
            context.mask, context.suspects = context.mask & ~long, context.suspects | long
        return embeddings

    def state_dict(self) -> dict[str, Tensor]:
        """Return the limits."""
        return self.limits

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the limits."""
        self.limits = dict(state)


def job(context: Context, nodes: int) -> Job:
    """Return the run config's job, or else the embedded digits, defended by `NormLimit`."""
    hooks = [Quarantine(), NormLimit, AutoencoderRecovery()]
    return Job.from_context(context, nodes, defense="none", hooks=hooks)


server = simulated_server_app(job)
client = simulated_party_app(job)
