"""The exact range of any model's answer, found by trying every message that the liars have.

A party that is held to its levels can send one of them or nothing, and anything else counts as
nothing. So no message gives an answer that is not tried here.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from flwr_vfl.defenses.level_tables import distinct_rows
from flwr_vfl.heads.intervals import Interval
from flwr_vfl.hooks.server import Blocks, join
from flwr_vfl.models.task import Task

MOST_TRIES = 10_000
"""The most combinations of messages to try for one row."""

_ROWS_AT_ONCE = 8192
# Float32 sums depend on the rows that they are computed with, so a narrower margin proves nothing.
_ROUNDING = 1e-5

Scoring = Callable[[Blocks, Tensor], Tensor]


def count_tries(counts: Mapping[str, int], liars: int) -> int:
    """Return how many messages any `liars` of the parties with these `counts` of levels have."""
    ways = [1] + [0] * min(liars, len(counts))
    for count in counts.values():
        ways = [1] + [now + fewer * (count + 1) for fewer, now in itertools.pairwise(ways)]
    return ways[-1]


def with_messages(
    blocks: Blocks, mask: Tensor, levels: Mapping[str, Tensor], choices: Tensor
) -> tuple[Blocks, Tensor]:
    """Return the rows with the parties in `levels` sending their `choices` ``[rows, parties]``.

    A choice is the position of a level. The one after the last is absence.
    """
    blocks, mask = dict(blocks), mask.clone()
    for (party, values), chosen in zip(levels.items(), choices.T, strict=True):
        blocks[party] = torch.cat([values, torch.zeros_like(values[:1])]).to(blocks[party])[chosen]
        mask[:, list(blocks).index(party)] = chosen < len(values)
    return blocks, mask


def every_answer(
    scoring: Scoring, blocks: Blocks, mask: Tensor, levels: Mapping[str, Tensor]
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Try every combination of the messages of the parties in `levels`, a few rows at a time.

    Yields
    ------
    rows, choices, scores : Tensor
        The rows' positions ``[n]``, the combinations ``[tries, parties]`` as `with_messages` takes
        them, and the scores ``[n, tries, outputs]``.
    """
    ranges = [range(len(values) + 1) for values in levels.values()]
    choices = torch.tensor([*itertools.product(*ranges)], device=mask.device)
    positions = torch.arange(len(mask), device=mask.device)
    for rows in positions.split(math.ceil(_ROWS_AT_ONCE / len(choices))):
        repeated = rows.repeat_interleave(len(choices))
        own = {party: block[repeated] for party, block in blocks.items()}
        scores = scoring(*with_messages(own, mask[repeated], levels, choices.repeat(len(rows), 1)))
        yield rows, choices, scores.unflatten(0, (len(rows), len(choices)))


def enumerated_interval(
    task: Task,
    scoring: Scoring,
    blocks: Blocks,
    mask: Tensor,
    scores: Tensor,
    levels: Mapping[str, Tensor],
    liars: int,
) -> Interval:
    """Return the range of `scores` over what any `liars` of the parties in `levels` can send."""
    low, high, margins = _extremes(task, scores[:, None])
    for members in itertools.combinations(levels, min(liars, len(levels))):
        if not members or not len(mask):
            break
        # Rows in which the other parties sent the same have the same range.
        others = [party not in members for party in blocks]
        honest = {party: block for party, block in blocks.items() if party not in members}
        first, which = distinct_rows(
            join(honest | {"": mask.to(scores) * scores.new_tensor(others)})
        )
        distinct = {party: block[first] for party, block in blocks.items()}
        answers = every_answer(scoring, distinct, mask[first], {p: levels[p] for p in members})
        parts = zip(*(_extremes(task, tried) for _, _, tried in answers), strict=True)
        lowest, highest, narrowest = (torch.cat(part)[which] for part in parts)
        low, high, margins = low.minimum(lowest), high.maximum(highest), margins.minimum(narrowest)
    if task.is_regression:
        return Interval(low[:, 0], high[:, 0], None)
    decided = task.decide(scores)[:, None]
    shown = torch.ones_like(decided) if task.kind == "binary" else decided
    certified = margins.gather(1, decided)[:, 0] > _ROUNDING
    return Interval(low.gather(1, shown)[:, 0], high.gather(1, shown)[:, 0], certified)


def _extremes(task: Task, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return over the tries of ``[n, tries, outputs]`` each output's least and greatest answer.

    The third is each class's least lead over all others, which is positive if it always wins.
    """
    scores = scores.double()
    if task.is_regression:
        low, high = scores.aminmax(dim=1)
        return low, high, low
    low, high = scores.softmax(2).aminmax(dim=1)
    shifted = task.shift(scores.flatten(0, 1)).view_as(scores)
    best, second = shifted.topk(2).values.split(1, dim=2)
    return low, high, (shifted - second.where(shifted == best, best)).amin(1)
