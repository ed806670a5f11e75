"""Eq. 13 among decisions, and the certificates that follow from it.

With at most k liars, a *hypothesis* names k parties as the liars. A *panel* is what is left when
2k parties are taken out, and it has a head that sees those parties alone. A hypothesis *holds* for
a class when every panel free of its parties votes for that class.

Two hypotheses always share a panel, so they cannot hold for different classes. And whether a
hypothesis holds does not depend on anything its own parties send. So if the hypothesis that names
the true liars holds for a class, they cannot make any other class hold.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

_MOST_SEATS = 6
ABSTAIN = -1


def seat_sets(suspect: Sequence[bool], liars: int, size: int) -> Tensor:
    """Return ``[sets, M]``: the untrusted parties in each choice of `size` seats.

    Many parties share a few *seats*, in turn. k liars then sit in at most k seats, so an argument
    about sets of parties goes through on seats, with a bounded number of sets.
    """
    untrusted = [party for party, may_lie in enumerate(suspect) if may_lie]
    seats = min(len(untrusted), max(_MOST_SEATS, 2 * liars + 1))
    chosen = list(itertools.combinations(range(seats), min(size, seats)))
    sets = torch.zeros(len(chosen), len(suspect), dtype=torch.bool)
    for row, taken in enumerate(chosen):
        sets[row, [p for place, p in enumerate(untrusted) if place % seats in taken]] = True
    return sets


class Panels:
    """The panels and hypotheses of a federation.

    Attributes
    ----------
    members : Tensor
        ``[P, M]``, true where a panel includes a party. Trusted parties are on every panel.
    accused : Tensor
        ``[H, M]``, true where a hypothesis names a party.
    free : Tensor
        ``[H, P]``, true where a panel has none of a hypothesis's parties.
    """

    def __init__(self, suspect: Sequence[bool], liars: int) -> None:
        self.liars = liars
        self._suspect = torch.tensor(list(suspect))
        # Without an honest majority, nothing can say who lies.
        kept = slice(None if sum(suspect) > 2 * liars > 0 else 0)
        self.members = ~seat_sets(suspect, liars, 2 * liars)[kept]
        self.accused = seat_sets(suspect, liars, liars)[kept]
        self.free = ~(self.accused[:, None] & self.members[None]).any(2)

    def __len__(self) -> int:
        return len(self.members)

    def complete(self, mask: Tensor) -> Tensor:
        """Return ``[n, P]``, true where a panel has all of its untrusted members."""
        needed = (self.members & self._suspect).to(mask.device)
        return (~mask).float() @ needed.float().T == 0

    def verdicts(self, votes: Tensor, mask: Tensor) -> Tensor:
        """Return the class ``[n, H]`` that each hypothesis holds for, given `votes` ``[n, P]``."""
        votes = votes.where(self.complete(mask), ABSTAIN)
        columns = []
        for free in self.free:
            lowest, highest = votes[:, free].aminmax(dim=1)
            columns.append(lowest.where(lowest == highest, ABSTAIN))
        return torch.stack(columns, dim=1)

    def support(self, log_probabilities: Tensor, mask: Tensor) -> Tensor:
        """Return ``[n, H, C]``: the least that any of a hypothesis's panels gives each class."""
        known = log_probabilities.where(self.complete(mask)[..., None], -torch.inf)
        return torch.stack([known[:, free].amin(1) for free in self.free], dim=1)

    def certified(self, verdicts: Tensor, mask: Tensor) -> Tensor:
        """Return ``[n]``: whether every hypothesis that could be the true one holds.

        A party that is absent has used up part of the allowance (Eq. 6), so only hypotheses that
        name it could be true. None names a trusted party, so a row that lacks one is not certified.
        """
        possible = (~mask).float() @ (~self.accused).float().T.to(mask.device) == 0
        allowed = possible.any(1) & ((~mask).sum(1) <= self.liars)
        return allowed & ((verdicts != ABSTAIN) | ~possible).all(1)

    def ranges(self, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return each hypothesis's lowest and highest of the panels' `values` ``[n, P, T]``.

        Both are ``[n, H, T]``, and infinite where one of its panels is incomplete.
        """
        complete = self.complete(mask)[..., None]
        lows, highs = values.where(complete, -torch.inf), values.where(complete, torch.inf)
        return (
            torch.stack([lows[:, free].amin(1) for free in self.free], dim=1),
            torch.stack([highs[:, free].amax(1) for free in self.free], dim=1),
        )
