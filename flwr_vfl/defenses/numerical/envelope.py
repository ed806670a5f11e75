"""An outlier test of each party's embeddings against its own training embeddings alone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flwr_vfl.defenses.numerical.blocks import block_norms

# New honest rows of real tables reach up to twice the training rows' largest distance.
_MARGIN = 3.0
_MARGIN_FOR_FEW_ROWS = 300
_VARIANCE_FLOOR = 0.01


class Envelope(nn.Module):
    """An ellipsoid per block: a multiple of the training rows' largest Mahalanobis distance.

    The covariance is the plain one, so the ellipsoid is long where honest rows have a tail. It is
    thin in other directions, in which a scaled or noisy embedding falls outside it.

    In a regression, the linear prediction of the target is held to the same multiple of its own
    range, on each side of its mean. Otherwise one far row in any direction would leave a lie room
    in the direction in which it does most harm.
    """

    centre: Tensor
    whitening: Tensor
    directions: Tensor
    extremes: Tensor

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.widths = list(widths)
        self.register_buffer("centre", torch.zeros(sum(widths)))
        self.register_buffer("whitening", torch.zeros(sum(widths), sum(widths)))
        self.register_buffer("directions", torch.zeros(sum(widths), 2))
        # The lowest and highest numbers to accept in any case. At first none lies between them.
        self.register_buffer("extremes", torch.tensor([[1.0], [-1.0]]).repeat(1, sum(widths)))

    def fit(self, embeddings: Tensor, mask: Tensor, values: Tensor | None = None) -> None:
        """Fit to the rows ``[n, D]`` where `mask` ``[n, M]`` is true, and any target ``[n]``."""
        centres, matrices = [], []
        for party, block in enumerate(embeddings.split(self.widths, dim=1)):
            rows = block[mask[:, party]].double()
            count = max(1, len(rows))
            centres.append(rows.sum(0) / count)
            rows -= centres[-1]
            variances, axes = torch.linalg.eigh(rows.T @ rows / count)
            # The second term gives a party with constant embeddings a radius relative to them.
            floor = _VARIANCE_FLOOR * variances.mean() + 1e-6 * centres[-1].square().mean() + 1e-18
            matrix = axes / (variances.clamp_min(0) + floor).sqrt()
            largest = (rows @ matrix).norm(dim=1).max().clamp_min(1) if len(rows) else torch.inf
            margin = _MARGIN + _MARGIN_FOR_FEW_ROWS / count
            matrices.append(matrix / (largest * margin))
            if values is not None and len(rows):
                own = values[mask[:, party]].double()
                slope = matrix @ matrix.T @ rows.T @ (own - own.mean())
                sides = torch.stack([slope, -slope], dim=1)
                reach = margin * (rows @ sides).amax(0).clamp_min((rows @ slope).std())
                self.directions.split(self.widths)[party].copy_((sides / reach).nan_to_num(0, 0, 0))
        self.centre.copy_(torch.cat(centres))
        self.whitening.copy_(torch.block_diag(*matrices))

    def accept_extremes(self, embeddings: Tensor) -> None:
        """From now on, pass any block whose every number lies within its range in these rows."""
        self.extremes.copy_(torch.stack(embeddings.aminmax(dim=0)))

    def outside(self, embeddings: Tensor) -> Tensor:
        """Return ``[n, M]``, true for the blocks that fail the range check."""
        is_within = (embeddings >= self.extremes[0]) & (embeddings <= self.extremes[1])
        passed = torch.stack([part.all(1) for part in is_within.split(self.widths, 1)], dim=1)
        return (self.forward(embeddings) > 1) & ~passed

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return each block's distance ``[n, M]`` from its centre. Above 1 is outside."""
        # Block by block, or one party's overflow would spoil the others' distances.
        blocks = (embeddings - self.centre).split(self.widths, dim=1)
        rows = self.whitening.split(self.widths)
        whitened = [
            block @ rows[party].split(self.widths, dim=1)[party]
            for party, block in enumerate(blocks)
        ]
        pairs = zip(blocks, self.directions.split(self.widths), strict=True)
        along = torch.stack([(block @ sides).amax(1) for block, sides in pairs], dim=1)
        return block_norms(torch.cat(whitened, dim=1), self.widths).fmax(along)
