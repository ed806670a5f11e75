"""A client with a module of its own, whose inputs pass through a secret rotation.

Run it with ``flwr run clients/orthogonal --federation-config num-supernodes=4``.
"""

import math
from collections.abc import Sequence

import torch
from flwr.app import Context
from torch import Tensor, nn

from flwr_vfl import Job, simulated_party_app, simulated_server_app
from flwr_vfl.privacy import rotate


class ResidualBottom(nn.Module):
    """A dense layer, one residual block, and a dense layer to the embedding."""

    def __init__(self, inputs: int, width: int, hidden: int = 64) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(inputs, hidden), nn.Linear(hidden, width)
        self.block = nn.Sequential(nn.LayerNorm(hidden), nn.GELU(), nn.Linear(hidden, hidden))

    def forward(self, rows: Tensor) -> Tensor:
        """Map ``[rows, ...]`` to ``[rows, width]``."""
        hidden = self.first(rows.flatten(1))
        embeddings: Tensor = self.last(hidden + self.block(hidden))
        return embeddings


def bottom(shape: Sequence[int], width: int) -> nn.Module:
    """Return the bottom behind a new secret rotation, which is stored with the party's weights."""
    return rotate(ResidualBottom(math.prod(shape), width), torch.zeros(2, *shape), "input")


def job(context: Context, nodes: int) -> Job:
    """Return the run config's job, or else the embedded digits, with this bottom at each party."""
    party = {"bottom": bottom, "optimizer": "invariant-adam"}
    # The rotation protects real embeddings, which only split learning sends.
    return Job.from_context(context, nodes, schedule="epoch", party=party)


server = simulated_server_app(job)
client = simulated_party_app(job)
