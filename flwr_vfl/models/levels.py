"""Replace each row by the nearest of a few values (vector quantisation by k-means)."""

import torch
from torch import Tensor

_MOST_ROWS = 50_000
_ITERATIONS = 25


def fit_levels(rows: Tensor, count: int) -> Tensor:
    """Return at most `count` distinct values ``[levels, width]`` that lie near `rows`.

    Squared error draws levels into thin tails, which equal shares of the rows would merge.
    """
    generator = torch.Generator().manual_seed(0)
    sample = rows.detach().cpu().double()
    if len(sample) > _MOST_ROWS:
        sample = sample[torch.randperm(len(sample), generator=generator)[:_MOST_ROWS]]
    centres = sample.mean(0, keepdim=True)
    errors = (sample - centres).square().sum(1)
    # Greedy k-means++: of a few rows drawn by their error, add the one that lowers it most.
    while len(centres) < count and errors.sum() > 0:
        drawn = sample[torch.multinomial(errors, 4, replacement=True, generator=generator)]
        lowered = torch.minimum(errors, (sample - drawn[:, None]).square().sum(2))
        best = lowered.sum(1).argmin()
        centres, errors = torch.cat([centres, drawn[best, None]]), lowered[best]
    for _ in range(_ITERATIONS):
        which = nearest_level(sample, centres)
        sizes = torch.bincount(which, minlength=len(centres))[:, None]
        sums = torch.zeros_like(centres).index_add(0, which, sample)
        centres = (sums / sizes)[sizes[:, 0] > 0]
    distinct: Tensor = centres.to(rows).unique(dim=0)
    return distinct


def nearest_level(rows: Tensor, levels: Tensor) -> Tensor:
    """Return for each of `rows` ``[n, width]`` the position of the nearest of `levels`."""
    rows, levels = rows.double(), levels.double()
    if levels.shape[1] == 1:
        values, order = levels[:, 0].sort()
        return order[torch.bucketize(rows[:, 0].contiguous(), (values[1:] + values[:-1]) / 2)]
    return torch.cat([torch.cdist(part, levels).argmin(1) for part in rows.split(_MOST_ROWS)])
