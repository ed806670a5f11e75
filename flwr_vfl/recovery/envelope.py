"""An outlier test of each party's embeddings against its own training embeddings alone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flwr_vfl.recovery.blocks import block_norms

# New honest rows of real tables reach up to twice the training rows' largest distance.
_MARGIN = 3.0
_MARGIN_FOR_FEW_ROWS = 300
_VARIANCE_FLOOR = 0.01


class Envelope(nn.Module):
    """An ellipsoid per block: a multiple of the training rows' largest Mahalanobis distance.

    The covariance is the plain one, so the ellipsoid is long where honest rows have a tail. It is
    thin in other directions, in which a scaled or noisy embedding falls outside it.
    """

    centre: Tensor
    whitening: Tensor

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.widths = list(widths)
        self.register_buffer("centre", torch.zeros(sum(widths)))
        self.register_buffer("whitening", torch.zeros(sum(widths), sum(widths)))

    def fit(self, embeddings: Tensor, mask: Tensor, values: Tensor | None = None) -> None:
        """Fit to the rows ``[n, D]`` where `mask` ``[n, M]`` is true.

        Given a regression's `values` ``[n, T]``, it also bounds the directions that predict them.
        Otherwise one far row in any direction leaves a lie room in these, where it does most harm.
        """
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
            if values is not None and len(rows):
                matrix = _narrowed(matrix, rows, values[mask[:, party]].double())
            largest = (rows @ matrix).norm(dim=1).max().clamp_min(1) if len(rows) else torch.inf
            matrices.append(matrix / (largest * (_MARGIN + _MARGIN_FOR_FEW_ROWS / count)))
        self.centre.copy_(torch.cat(centres))
        self.whitening.copy_(torch.block_diag(*matrices))

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return each block's distance ``[n, M]`` from its centre. Above 1 is outside."""
        # Block by block, or one party's overflow would spoil the others' distances.
        blocks = (embeddings - self.centre).split(self.widths, dim=1)
        rows = self.whitening.split(self.widths)
        whitened = [
            block @ rows[party].split(self.widths, dim=1)[party]
            for party, block in enumerate(blocks)
        ]
        return block_norms(torch.cat(whitened, dim=1), self.widths)


def _narrowed(whitening: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Add each linear prediction of `values` to the distance, with as wide a range as the rest."""
    whitened = rows @ whitening
    directions = whitened.T @ (values - values.mean(0))
    directions /= (whitened @ directions).abs().amax(0).clamp_min(1e-30)
    directions *= whitened.norm(dim=1).max()
    identity = torch.eye(len(whitening)).to(whitening)
    narrowed: Tensor = whitening @ torch.linalg.cholesky(identity + directions @ directions.T)
    return narrowed
