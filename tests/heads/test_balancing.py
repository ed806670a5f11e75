import copy

import torch

from flwr_vfl.heads.balancing import fit_plain_or_balanced
from flwr_vfl.heads.head import Examples, fit_head, measure_risk, mlp_head
from flwr_vfl.models.task import Task
from flwr_vfl.randomness import seeded

TASK, PARTIES = Task("binary", 2), 8


def fits(interaction):
    """Fit both ways, on blocks that show one factor strongly and two others faintly."""
    with seeded(0):
        factors, head = torch.randn(3000, 3), mlp_head(3 * PARTIES, 2)
        views = factors.repeat(1, PARTIES) + 0.5 * torch.randn(3000, 3 * PARTIES)
        logits = factors[:, 0] + interaction * factors[:, 1] * factors[:, 2]
        targets = torch.bernoulli(logits.sigmoid()).long()
    rows = Examples(views * torch.tensor([0.2, 0.01, 0.01]).repeat(PARTIES), targets)
    train, validation, test = (rows.take(part) for part in torch.arange(3000).split(1000))
    plain = copy.deepcopy(head)
    fit_head(plain, TASK, train, validation, torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(0)
    fit_plain_or_balanced(head, TASK, [3] * PARTIES, train, validation, generator)
    return measure_risk(plain, TASK, test), measure_risk(head, TASK, test)


def test_what_faint_directions_show_together_is_learnt():
    plain, chosen = fits(interaction=3)
    assert chosen < plain - 0.05


def test_the_plain_fit_stays_where_they_show_nothing():
    plain, chosen = fits(interaction=0)
    assert chosen == plain
