"""Distance correlation (Székely et al., 2007), a penalty on dependence between two batches."""

import math

import torch
from torch import Tensor


def distance_correlation(inputs: Tensor, embeddings: Tensor) -> Tensor:
    """Return the sample distance correlation of a batch, a differentiable scalar in [0, 1].

    It is 1 when the embeddings are a rotated and scaled copy of the inputs, and falls towards 0
    for independent ones as the batch grows. A batch without variation, such as a single row,
    gives 0. Time and memory are quadratic in the number of rows.

    Parameters
    ----------
    inputs : Tensor
        ``[n, ...]``.
    embeddings : Tensor
        ``[n, width]``.
    """
    if len(inputs) != len(embeddings):
        raise ValueError(f"Got {len(inputs)} inputs for {len(embeddings)} embeddings.")
    if len(inputs) < 2:
        return embeddings.sum() * 0
    first = _centred_distances(inputs.to(embeddings.dtype))
    second = _centred_distances(embeddings)
    return _root((first * second).sum(), floor=0.0)


def _centred_distances(rows: Tensor) -> Tensor:
    """Return the doubly centred distances ``[n, n]``, scaled to unit norm unless all are zero."""
    rows = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    # Distances from inner products lose their digits to a common offset.
    rows = rows - rows.mean(dim=0)
    gram = rows @ rows.T
    lengths = gram.diagonal()[:, None] + gram.diagonal()
    rounding = 4 * torch.finfo(rows.dtype).eps * lengths.detach()
    distances = _root(lengths - 2 * gram, floor=rounding)
    means = distances.mean(dim=0)
    centred = distances - means - means[:, None] + means.mean()
    norm = _root(centred.square().sum(), floor=0.0)
    return centred / norm.masked_fill(norm == 0, 1)


def _root(squares: Tensor, floor: Tensor | float) -> Tensor:
    """Return square roots, and 0 with no gradient up to `floor`, where the slope is unbounded."""
    vanishing = squares <= floor
    return squares.masked_fill(vanishing, 1).sqrt().masked_fill(vanishing, 0)
