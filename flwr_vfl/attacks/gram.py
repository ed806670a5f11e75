"""Inner products of a party's rows, from false gradients (Semenov et al., 2024, Lemma 2)."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from flwr_vfl.hooks.server import Blocks, Hook, HookContext


@dataclass(kw_only=True)
class GramProbe(Hook):
    """A label holder that sends unit gradients, each for one row and one coordinate.

    A dense layer under SGD then moves by ``-rate * (XXᵀ + 1) G``, which a rotation leaves as it
    is. Deeper bottoms and Adam give only an approximation. Use the batch schedule with all rows in
    one batch, so that every step releases them all. The probes are the job's first rows, as many
    in each step as the embedding is wide. It runs on the strategy's device.
    """

    party: str
    _probed: int = field(default=0, init=False)

    def on_gradients(self, gradients: Blocks, context: HookContext) -> Blocks:
        """Return the next probes in place of the party's gradient."""
        if self.party not in gradients:
            return gradients
        real = gradients[self.party]
        probes = self._probed + torch.arange(real.shape[1])
        self._probed += len(probes)
        return gradients | {self.party: (context.rows.cpu()[:, None] == probes).to(real)}


def inner_products(releases: Tensor, learning_rate: float) -> Tensor:
    """Return ``[rows, probes]``, each row's inner product with each probe of a `GramProbe`.

    Parameters
    ----------
    releases : Tensor
        ``[steps + 1, rows, width]``, one for each version of the bottom.
    learning_rate : float
        The party's. A wrong one scales and shifts the result.
    """
    # The bias is a further input that is 1 in every row.
    return -releases.diff(dim=0).transpose(0, 1).flatten(1) / learning_rate - 1
