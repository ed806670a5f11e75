"""The defences that RVFR is compared with."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from flwr_vfl.defenses.arguments import checked
from flwr_vfl.defenses.fitted import FittedHook
from flwr_vfl.defenses.numerical.blocks import block_norms
from flwr_vfl.defenses.numerical.masked import MaskedAutoencoder
from flwr_vfl.hooks.server import Blocks, Hook, HookContext, join, split_like

_VFLIP_STEPS = 800


@checked
class LaplaceNoise(Hook):
    """Add Laplace noise to gradients (Liu et al., 2020). The default is RVFR's for CIFAR-10."""

    variance: NonNegativeFloat = 1e-4

    def on_gradients(self, gradients: Blocks, context: HookContext) -> Blocks:
        """Return the gradients with noise."""
        joined = join(gradients)
        draws = torch.empty(2, *joined.shape).exponential_(generator=context.generator)
        noise = math.sqrt(self.variance / 2) * (draws[0] - draws[1])
        return split_like(joined + noise.to(joined), gradients)


@checked
class Sparsification(Hook):
    """Zero all but the largest gradients (Liu et al., 2020). The default is RVFR's for CIFAR-10."""

    sparsity: Annotated[float, Field(ge=0, le=1)] = 0.95

    def on_gradients(self, gradients: Blocks, context: HookContext) -> Blocks:
        """Return each party's gradients with the smallest share of entries set to zero."""
        return {party: self._sparsify(gradient) for party, gradient in gradients.items()}

    def _sparsify(self, gradient: Tensor) -> Tensor:
        zeroed = min(gradient.numel() - 1, round(self.sparsity * gradient.numel()))
        if zeroed < 1:
            return gradient
        return gradient * (gradient.abs() > gradient.abs().flatten().sort().values[zeroed - 1])


class _Votes(nn.Module):
    limits: Tensor

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.autoencoder = MaskedAutoencoder(widths)
        self.register_buffer("limits", torch.zeros(len(widths)))

    def errors(self, embeddings: Tensor, mask: Tensor) -> Tensor:
        """Return ``[rows, voter, party]``: how badly each party alone predicts each block."""
        alone = torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)
        guesses = (self.autoencoder(embeddings, mask & voter) for voter in alone)
        errors = [block_norms(embeddings - guess, self.autoencoder.widths) for guess in guesses]
        counted = mask[:, :, None] & mask[:, None, :] & ~alone
        return torch.stack(errors, dim=1).where(counted, torch.nan)


@checked
class Vflip(FittedHook):
    """VFLIP (Cho et al., 2024): drop blocks that most other parties vote against, rebuild all.

    A party votes against a block that it predicts worse than two deviations above the mean.
    """

    def build(self, widths: Sequence[int], suspect: Sequence[bool], outputs: int) -> nn.Module:
        """Create the masked autoencoder."""
        self._votes = _Votes(widths)
        return self._votes

    @torch.no_grad()
    def fit(self, embeddings: Blocks, context: HookContext) -> None:
        """Learn to predict a block from all others, and from each other alone."""
        joined, _ = self.begin_fit(embeddings, context.mask, context)
        mask = context.mask[~context.is_validation]
        rows = self.scaler.standardise(joined[~context.is_validation], mask)

        def hide(present: Tensor) -> Tensor:
            draws = torch.rand(present.shape, generator=context.generator)
            one = draws == draws.amax(1, keepdim=True)
            # Half of the rows show only that party, and the other half all but it.
            return present & (one == (torch.arange(len(one)) % 2 == 0)[:, None]).to(present.device)

        self._votes.autoencoder.fit(rows, mask, hide, context.generator, _VFLIP_STEPS, 5e-3)
        errors = self._votes.errors(rows[:20_000], mask[:20_000]).flatten(0, 1)
        mean = errors.nanmean(0)
        self._votes.limits.copy_(mean + 2 * (errors - mean).square().nanmean(0).sqrt())
        self._votes.requires_grad_(False)

    def before_head(self, embeddings: Blocks, context: HookContext) -> Blocks:
        """Return every block as the kept blocks of the other parties predict it."""
        joined, mask = join(embeddings), context.mask
        self.place(joined)
        rows = self.scaler.standardise(joined, mask)
        votes = (self._votes.errors(rows.detach(), mask) > self._votes.limits).sum(1)
        context.drop(votes > mask.sum(1, keepdim=True) / 2)
        alone = torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)
        guesses = (self._votes.autoencoder(rows, context.mask & ~own) for own in alone)
        return {
            party: split_like(guess, embeddings)[party]
            for party, guess in zip(embeddings, guesses, strict=True)
        }
