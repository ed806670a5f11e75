"""Outlier Pursuit (Xu, Caramanis and Sanghavi, 2012), the linear case of RVFR's Stage 2."""

import math

import torch
from torch import Tensor

_MOST_ITERATIONS = 2000


def outlier_pursuit(embeddings: Tensor, corrupted_fraction: float) -> tuple[Tensor, Tensor]:
    """Split embeddings into a low-rank part and a few corrupted samples (Eq. 2).

    Minimises ``‖L‖_* + λ Σⱼ ‖Eⱼ‖₂`` subject to ``H = L + E`` by the alternating direction
    method of multipliers. Under Theorem 1's conditions the rows of L span the clean subspace
    exactly. The corrupted rows themselves are not restored.

    Parameters
    ----------
    embeddings : Tensor
        ``[n, D]``, one sample a row.
    corrupted_fraction : float
        β, a bound on the share of corrupted rows. It sets Theorem 1's ``λ = 3 / (7 sqrt(βn))``.

    Returns
    -------
    low_rank : Tensor
        L, ``[n, D]``.
    outliers : Tensor
        E, ``[n, D]``, exactly zero in the rows judged clean.
    """
    if not 0 < corrupted_fraction <= 1:
        raise ValueError(f"The corrupted fraction must be in (0, 1], not {corrupted_fraction}.")
    observed = embeddings.detach()
    low_rank, outliers, dual = (torch.zeros_like(observed) for _ in range(3))
    if not observed.any():
        return low_rank, outliers
    weight = 3 / (7 * math.sqrt(corrupted_fraction * len(observed)))
    # The median row sets the scale, since the corrupted ones can be arbitrarily large.
    norms = observed.norm(dim=1)
    step = float(norms[norms > 0].median()) * math.sqrt(len(observed)) / 4
    tolerance = torch.finfo(observed.dtype).eps ** 0.7 * step

    for _ in range(_MOST_ITERATIONS):
        previous = low_rank
        outliers = shrink_rows(observed - low_rank + dual, weight * step)
        left, values, right = torch.linalg.svd(observed - outliers + dual, full_matrices=False)
        low_rank = left * (values - step).clamp_min(0) @ right
        gap = observed - outliers - low_rank
        dual += gap
        if max(gap.norm(), (low_rank - previous).norm()) <= tolerance:
            break
    return low_rank, outliers


def shrink_rows(rows: Tensor, amount: Tensor | float) -> Tensor:
    """Shorten each row by `amount`, at most to zero: the proximal map of a sum of row norms."""
    norms: Tensor = rows.norm(dim=1, keepdim=True)
    return rows * torch.where(norms > amount, 1 - amount / norms, 0)
