"""Replace each row by the nearest of a few values (vector quantisation by weighted k-means)."""

import torch
from torch import Tensor

_MOST_ROWS = 20_000
_ITERATIONS, _ITERATIONS_OF_SEVERAL = 25, 10


def fit_levels(
    rows: Tensor, count: int, weights: Tensor | None = None, start: Tensor | None = None
) -> Tensor:
    """Return at most `count` distinct values ``[levels, width]`` that lie near `rows`.

    They minimise the squared error, times any `weights` ``[n]``. That draws levels into thin tails,
    which equal shares of the rows would merge. Each is the nearest level of at least one row.
    The search begins with the values `start`, or else with the mean.
    """
    generator = torch.Generator().manual_seed(0)
    sample = rows.detach().cpu().double()
    weights = sample.new_ones(len(sample)) if weights is None else weights.to(sample)
    centres = (weights @ sample / weights.sum())[None] if start is None else start.to(sample)
    errors = weights * (sample - centres[nearest_level(sample, centres)]).square().sum(1)
    if len(sample) > _MOST_ROWS:
        # Half by error, so that the few far rows of a rare class are in the sample.
        chances = weights / weights.sum() + errors / errors.sum().clamp_min(1e-300)
        points = (torch.arange(_MOST_ROWS).double() + 0.5) * (chances.sum() / _MOST_ROWS)
        drawn = torch.searchsorted(chances.cumsum(0), points)
        sample, weights, errors = (
            sample[drawn],
            *(v[drawn] / chances[drawn] for v in (weights, errors)),
        )
    # Greedy k-means++: of a few rows drawn by their error, add the one that lowers it most.
    while len(centres) < count and errors.sum() > 0:
        candidates = sample[torch.multinomial(errors, 4, replacement=True, generator=generator)]
        distances = torch.cdist(candidates, sample, compute_mode="donot_use_mm_for_euclid_dist")
        lowered = torch.minimum(errors, weights * distances.square())
        best = lowered.sum(1).argmin()
        centres, errors = torch.cat([centres, candidates[best, None]]), lowered[best]
    for _ in range(_ITERATIONS if sample.shape[1] == 1 else _ITERATIONS_OF_SEVERAL):
        which = nearest_level(sample, centres)
        sizes = torch.bincount(which, weights, len(centres))[:, None]
        sums = torch.zeros_like(centres).index_add(0, which, weights[:, None] * sample)
        centres = (sums / sizes)[sizes[:, 0] > 0]
    distinct = centres.to(rows.dtype).unique(dim=0)
    used: Tensor = distinct[nearest_level(sample, distinct).unique()]
    return used.to(rows.device)


def nearest_level(rows: Tensor, levels: Tensor) -> Tensor:
    """Return for each of `rows` ``[n, width]`` the position of the nearest of `levels`."""
    rows, levels = rows.double(), levels.double()
    if levels.shape[1] == 1:
        values, order = levels[:, 0].sort()
        return order[torch.bucketize(rows[:, 0].contiguous(), (values[1:] + values[:-1]) / 2)]
    lengths = levels.square().sum(1)
    parts = rows.split(_MOST_ROWS)
    return torch.cat([torch.addmm(lengths, part, levels.T, alpha=-2).argmin(1) for part in parts])
