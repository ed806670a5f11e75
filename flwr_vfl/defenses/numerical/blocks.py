"""Convert between a value per party, ``[n, M]``, and all blocks side by side, ``[n, D]``."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor


def expand_mask(mask: Tensor, widths: Sequence[int]) -> Tensor:
    """Repeat each party's flag or factor over its block: ``[..., M] -> [..., D]``."""
    if len(set(widths)) == 1:
        return mask[..., None].expand(*mask.shape, widths[0]).flatten(-2)
    return mask[..., _owners(tuple(widths), mask.device)]


def block_norms(residual: Tensor, widths: Sequence[int]) -> Tensor:
    """Return each block's norm, ``[..., D] -> [..., M]``, with a zero gradient at zero."""
    squares: Tensor
    if len(set(widths)) == 1:
        squares = residual.square().unflatten(-1, (len(widths), widths[0])).sum(-1)
    else:
        squares = torch.stack([b.sum(-1) for b in residual.square().split(list(widths), -1)], -1)
    if not squares.requires_grad:
        return squares.sqrt()
    # Unlike torch's own norm, this keeps second derivatives finite for unrolled attacks.
    zero = squares == 0
    return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


@functools.cache
def _owners(widths: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.repeat_interleave(torch.tensor(widths, device=device))
