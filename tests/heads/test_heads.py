import torch
from torch import nn

from flwr_vfl.heads.head import fit_head, mlp_head
from flwr_vfl.models.task import Task


def slope_after_fitting(validation_targets):
    head, rows = nn.Linear(1, 1, bias=False), torch.ones(8, 1)
    nn.init.zeros_(head.weight)
    validation = rows[: len(validation_targets)], validation_targets
    fit_head(head, Task("regression", 1), (rows, rows), validation, torch.Generator())
    return head.weight.item()


def test_a_head_is_left_where_it_was_best_on_the_validation_rows():
    assert abs(slope_after_fitting(torch.full((8, 1), 0.1)) - 0.1) < 0.02
    assert slope_after_fitting(torch.zeros(0, 1)) > 0.2


def test_a_tail_that_the_validation_rows_lack_is_still_learnt():
    features = torch.eye(2)[(torch.arange(200) < 4).long()]
    head = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(head.weight)
    validation = features[4:20], torch.zeros(16, 1)
    fit_head(
        head, Task("regression", 1), (features, features[:, 1:]), validation, torch.Generator()
    )
    assert head.weight[0, 1] > 0.15  # The first state to be checked has under 0.03.


def test_a_rare_class_among_several_is_learnt_at_its_true_rate():
    generator = torch.Generator().manual_seed(0)
    features, draws = torch.randn(2, 30_000, 4, generator=generator)
    is_rare = torch.rand(30_000, generator=generator) < 0.005
    targets = torch.where(is_rare, 2, (features[:, 0] + draws[:, 0] > 0).long())
    features[:, 1] += 6 * is_rare
    with torch.random.fork_rng():
        torch.manual_seed(0)
        head = mlp_head(4, 3)
    train, validation = (
        (features[rows], targets[rows]) for rows in (slice(7000), slice(7000, 8000))
    )
    fit_head(head, Task("multiclass", 3), train, validation, generator)
    chances = head(features[8000:]).softmax(1)[:, 2]
    assert (chances[is_rare[8000:]] > 0.5).float().mean() > 0.88
    assert 0.8 < chances.sum() / is_rare[8000:].sum() < 1.25
