"""Eq. 13 applied to the predictions of several heads, and the certificates that follow from it.

Suppose that at most k parties are malicious (`liars`). A *hypothesis* is a set of k parties that
could be the malicious ones. A *panel* is the subset that is left when 2k parties are removed. It
has a head that sees only those parties. A hypothesis *holds* for a class when every panel that has
none of its parties predicts that class. Shapes use P for panels, H for hypotheses, C for classes
and T for a regression's targets.

Two hypotheses always share a panel, so they cannot hold for different classes. And whether a
hypothesis holds does not depend on anything its own parties send. So if the hypothesis that names
the true liars holds for a class, they cannot make any other class hold.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

_MOST_GROUPS = 6
ABSTAIN = -1


def group_sets(suspect: Sequence[bool], liars: int, size: int) -> Tensor:
    """Return ``[sets, M]``: the untrusted parties in each combination of `size` groups.

    Untrusted parties are assigned round-robin to at most ``max(6, 2k + 1)`` groups.
    k malicious parties occupy at most k groups, so the guarantee for sets of parties also holds for
    sets of groups, and the number of sets is bounded.
    """
    untrusted = [party for party, may_lie in enumerate(suspect) if may_lie]
    groups = min(len(untrusted), max(_MOST_GROUPS, 2 * liars + 1))
    chosen = list(itertools.combinations(range(groups), min(size, groups)))
    sets = torch.zeros(len(chosen), len(suspect), dtype=torch.bool)
    for row, taken in enumerate(chosen):
        sets[row, [p for place, p in enumerate(untrusted) if place % groups in taken]] = True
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
        # Without an honest majority, no vote can identify the liars, so there are no panels.
        kept = slice(None if sum(suspect) > 2 * liars > 0 else 0)
        self.members = ~group_sets(suspect, liars, 2 * liars)[kept]
        self.accused = group_sets(suspect, liars, liars)[kept]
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
        """Return ``[n, H, C]``: each class's lowest log-probability in a hypothesis's panels."""
        known = log_probabilities.where(self.complete(mask)[..., None], -torch.inf)
        return torch.stack([known[:, free].amin(1) for free in self.free], dim=1)

    def certified(self, verdicts: Tensor, mask: Tensor) -> Tensor:
        """Return ``[n]``: whether every hypothesis that could be the true one holds.

        An absent party counts as one of the k malicious ones (Eq. 6), so only hypotheses that
        contain it could be true. None contains a trusted party, so a row that lacks one is not
        certified.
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
