import pytest
import torch
from sklearn.metrics import roc_auc_score

from flwr_vfl.models.task import Task

CHANCES = torch.tensor([0.1, 0.3, 0.4, 0.8])
SCORES = torch.stack([1 - CHANCES, CHANCES], dim=1).log()


def test_the_threshold_moves_decisions_and_not_the_auc():
    targets = torch.tensor([0, 1, 0, 1])
    assert Task("binary", 2).decide(SCORES).tolist() == [0, 0, 0, 1]
    assert Task("binary", 2, 0.35).measure(SCORES, targets) == {"accuracy": 0.5, "auc": 0.75}


def test_a_score_that_the_rows_do_not_define_is_left_out():
    assert Task("binary", 2).measure(SCORES, torch.zeros(4, dtype=torch.long)) == {"accuracy": 0.75}
    assert Task("regression", 1).measure(torch.ones(1, 1), torch.ones(1, 1)) == {}


def test_r2_is_the_mean_over_the_targets():
    targets = torch.tensor([[1.0, 1], [-1, -1]])
    assert Task("regression", 2).measure(targets * torch.tensor([1, 0]), targets) == {"r2": 0.5}


def test_many_classes_stop_on_the_brier_score():
    risk = Task("multiclass", 4).risk(torch.zeros(1, 4), torch.tensor([2]))
    assert risk == pytest.approx(0.75**2 + 3 * 0.25**2)


def test_the_baseline_is_the_smoothed_share_of_each_class():
    shares = Task("multiclass", 3).baseline(torch.tensor([0, 0, 1])).exp()
    assert shares.tolist() == pytest.approx([3 / 6, 2 / 6, 1 / 6])


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("decimals", [0, 6], ids=["ties", "no ties"])
def test_the_auc_is_scikit_learns(is_weighted, decimals):
    draws = torch.Generator().manual_seed(0)
    targets = (torch.rand(500, generator=draws) < 0.2).long()
    ranking = (targets + torch.randn(500, generator=draws)).round(decimals=decimals)
    weights = torch.rand(500, generator=draws) if is_weighted else None
    scores = torch.stack([torch.zeros(500), ranking], 1)
    expected = roc_auc_score(targets, ranking, sample_weight=weights)
    assert Task("binary", 2).measure(scores, targets, weights)["auc"] == pytest.approx(expected)
