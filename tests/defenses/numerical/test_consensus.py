import itertools

import pytest
import torch

from flwr_vfl.defenses.numerical.consensus import ABSTAIN, Panels

FEDERATIONS = [
    ([True] * 3, 1),
    ([True] * 4, 1),
    ([True, True, False, True], 1),
    ([True] * 6, 2),
    ([True] * 11, 1),
    ([True] * 9, 2),
]


def mostly_agreeing(panels, generator, rows=400):
    votes = torch.randint(3, (rows, len(panels)), generator=generator)
    return votes.where(torch.rand(votes.shape, generator=generator) < 0.08, 0)


@pytest.mark.parametrize(("suspect", "liars"), FEDERATIONS)
def test_no_two_hypotheses_hold_for_different_classes(suspect, liars):
    panels, generator = Panels(suspect, liars), torch.Generator().manual_seed(0)
    votes = torch.randint(2, (3000, len(panels)), generator=generator)
    verdicts = panels.verdicts(votes, torch.ones(len(votes), len(suspect), dtype=torch.bool))
    assert (verdicts == 0).any()
    assert (verdicts == 1).any()
    assert not ((verdicts == 0).any(1) & (verdicts == 1).any(1)).any()


@pytest.mark.parametrize(("suspect", "liars"), FEDERATIONS)
def test_no_allowed_liars_or_absentees_change_a_certified_class(suspect, liars):
    panels, generator = Panels(suspect, liars), torch.Generator().manual_seed(0)
    votes = mostly_agreeing(panels, generator)
    mask = torch.ones(len(votes), len(suspect), dtype=torch.bool)
    verdicts = panels.verdicts(votes, mask)
    certified, honest = panels.certified(verdicts, mask), verdicts.amax(1)
    assert 0 < certified.sum() < len(votes)

    untrusted = [party for party, may_lie in enumerate(suspect) if may_lie]
    changed = torch.zeros_like(certified)
    for chosen in itertools.combinations(untrusted, liars):
        reached = panels.members[:, chosen].any(1)
        for lie, absent in itertools.product(range(3), [(), chosen[:1], chosen]):
            shown = mask.clone()
            shown[:, absent] = False
            changed |= panels.verdicts(votes.where(~reached, lie), shown).amax(1) != honest
    assert not (changed & certified).any()
    assert changed.any()


def test_an_absent_party_uses_up_the_allowance():
    panels = Panels([True] * 4, 1)
    mask = torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1], [0, 0, 1, 1]], dtype=torch.bool)
    verdicts = panels.verdicts(torch.zeros(3, len(panels), dtype=torch.long), mask)
    assert verdicts[1].tolist() == [0, ABSTAIN, ABSTAIN, ABSTAIN]
    assert panels.certified(verdicts, mask).tolist() == [True, True, False]


@pytest.mark.parametrize(("parties", "liars"), [(1, 1), (2, 1), (4, 2)])
def test_without_an_honest_majority_there_is_no_panel(parties, liars):
    assert len(Panels([True] * parties, liars)) == 0


def test_many_parties_need_no_more_panels_than_six():
    assert len(Panels([True] * 32, 1)) == len(Panels([True] * 6, 1)) == 15


def test_a_row_that_lacks_a_trusted_party_is_not_certified():
    panels = Panels([True, True, True, False], 1)
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]], dtype=torch.bool)
    verdicts = panels.verdicts(torch.zeros(2, len(panels), dtype=torch.long), mask)
    assert panels.certified(verdicts, mask).tolist() == [True, False]
