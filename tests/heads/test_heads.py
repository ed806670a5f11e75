import torch
from torch import nn

from flwr_vfl.heads.head import fit_head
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
