"""Standardise each party's block with robust statistics, and clip it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flwr_vfl.defenses.numerical.blocks import block_norms, expand_mask

BOUND = 8.0
ENOUGH_FOR_A_STRATUM = 20
_MOST_ROWS = 50_000


class BlockScaler(nn.Module):
    """Standardises embeddings ``[n, D]``. A block's statistics come from that block alone.

    Whatever a party sends, in training or later, no bounded value exceeds `BOUND`.
    """

    centre: Tensor
    spread: Tensor
    radius: Tensor

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.widths = list(widths)
        self.register_buffer("centre", torch.zeros(sum(widths)))
        self.register_buffer("spread", torch.ones(sum(widths)))
        self.register_buffer("radius", torch.ones(len(widths)))

    def fit(self, embeddings: Tensor, mask: Tensor, strata: Tensor) -> None:
        """Fit to `embeddings` ``[n, D]``, of which a few rows may be arbitrary.

        A block's clipping radius is twice the largest 90% quantile of its norm in any of the
        `strata` ``[n]``. One quantile over all rows would clip a rare class's distant rows.
        """
        centres, spreads = (part.split(self.widths) for part in (self.centre, self.spread))
        for party, block in enumerate(embeddings.split(self.widths, dim=1)):
            rows = mask[:, party].nonzero()[:, 0]
            if not len(rows):
                continue
            sample = rows[:: math.ceil(len(rows) / _MOST_ROWS)]
            centres[party].copy_(lower_median(block[sample], 0))
            offsets = block[rows] - centres[party]
            radius = 2 * largest_quantile(offsets.norm(dim=1), strata[rows], 0.9).clamp_min(1e-6)
            spread = _shorten(offsets, radius).square().mean(0).sqrt()
            # Dividing by a tiny spread would amplify an attacker's change to that coordinate.
            spreads[party].copy_(spread.clamp_min(0.1 * spread.square().mean().sqrt() + 1e-9))
            self.radius[party] = radius

    def standardise(self, embeddings: Tensor, mask: Tensor) -> Tensor:
        """Return standardised embeddings without any bound, and zeros for absent blocks."""
        return (embeddings - self.centre) / self.spread * expand_mask(mask, self.widths)

    def forward(self, embeddings: Tensor, mask: Tensor) -> Tensor:
        """Return standardised, bounded embeddings, and zeros for absent blocks."""
        offsets = embeddings - self.centre
        shrink = self.radius / block_norms(offsets, self.widths).clamp_min(self.radius)
        short = offsets * expand_mask(shrink, self.widths)
        return (short / self.spread).clamp(-BOUND, BOUND) * expand_mask(mask, self.widths)

    def within_radius(self, embeddings: Tensor) -> Tensor:
        """Return ``[n, M]``, true for the blocks whose norm is not clipped."""
        return block_norms(embeddings - self.centre, self.widths) <= self.radius


def is_rare(counts: Tensor) -> Tensor:
    """Return which strata are small beside the largest, and have too few rows to calibrate on."""
    return (counts < ENOUGH_FOR_A_STRATUM) & (5 * counts < counts.max())


def largest_quantile(values: Tensor, strata: Tensor, level: float) -> Tensor:
    """Return the largest `level` quantile of `values` that any stratum has."""
    return torch.stack([quantile(values[strata == s], level) for s in strata.unique()]).max()


def quantile(values: Tensor, level: float) -> Tensor:
    """Return the conformal quantile: the ``⌈level · (n + 1)⌉``-th smallest of `values` ``[n]``.

    A new draw exceeds it with probability at most ``1 - level``, if n is large enough to have that
    rank. ``torch.quantile`` has no such rule, and refuses more than 2²⁴ values.
    """
    return values.sort().values[min(len(values), math.ceil(level * (len(values) + 1))) - 1]


def lower_median(values: Tensor, dim: int) -> Tensor:
    """Return ``values.nanmedian(dim).values``, for which CUDA has no deterministic kernel."""
    middle = ((~values.isnan()).sum(dim, keepdim=True) - 1).clamp_min(0) // 2
    return values.sort(dim).values.gather(dim, middle).squeeze(dim)


def _shorten(rows: Tensor, radius: Tensor) -> Tensor:
    lengths: Tensor = rows.norm(dim=1, keepdim=True)
    return rows * (radius / lengths.clamp_min(radius))
