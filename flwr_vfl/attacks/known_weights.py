"""Inversion by a label holder that knows the initial weights (Semenov et al., 2024, Lemma 2)."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from flwr_vfl.devices import DeviceName, choose_device


@dataclass(frozen=True, kw_only=True)
class KnownWeights:
    """Solve a party's first release for its inputs, given the bottom as it was initialised.

    A single dense layer is solved by least squares, which is exact if the layer is at least as
    wide as its input. Any other bottom gets `steps` of gradient descent. Against a rotated party
    the solution is ``XU`` and not ``X``.
    """

    steps: int = 300
    device: DeviceName = "auto"

    def __call__(self, bottom: nn.Module, embeddings: Tensor, shape: Sequence[int]) -> Tensor:
        """Return rows ``[n, *shape]`` that `bottom` maps to `embeddings` ``[n, width]``."""
        embeddings = embeddings.to(choose_device(self.device))
        bottom = copy.deepcopy(bottom).to(embeddings).eval().requires_grad_(False)
        layers = [
            layer
            for layer in bottom.modules()
            if not isinstance(layer, nn.Sequential | nn.Flatten | nn.Identity)
        ]
        if len(layers) == 1 and isinstance(dense := layers[0], nn.Linear):
            offset = bottom(embeddings.new_zeros(1, *shape))
            rows: Tensor = (embeddings - offset) @ torch.linalg.pinv(dense.weight).T
            return rows.view(-1, *shape).cpu()
        rows = embeddings.new_zeros(len(embeddings), *shape, requires_grad=True)
        optimizer = torch.optim.Adam([rows], 0.1, eps=1e-12)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        spread = embeddings.var(0, correction=0).mean().clamp_min(1e-12)
        for _ in range(self.steps):
            optimizer.zero_grad()
            # Of the many rows that fit a narrow embedding, the prior picks one near the mean.
            misfit = (bottom(rows) - embeddings).square().mean() / spread
            (misfit + 0.01 * rows.square().mean()).backward()
            optimizer.step()
            schedule.step()
        return rows.detach().cpu()
