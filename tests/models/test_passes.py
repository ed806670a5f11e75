import pytest
import torch
from torch import nn

from flwr_vfl.learners.bottom import BottomLearner
from flwr_vfl.models import passes
from flwr_vfl.randomness import seeded


def test_one_row_uses_the_running_statistics_and_leaves_them():
    norm = nn.BatchNorm1d(1, eps=1e-12)
    assert passes.forward_training(norm, torch.tensor([[3.0]])).item() == pytest.approx(3)
    assert (norm.training, norm.num_batches_tracked) == (True, 0)


def test_a_frozen_pass_over_many_rows_drops_and_learns_nothing():
    module, rows = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(1, eps=1e-12)), torch.ones(9000, 1)
    torch.testing.assert_close(passes.forward_frozen(module, rows), rows)
    assert module[1].num_batches_tracked == 0


def test_batches_come_in_whole_passes():
    batches = passes.draw_batches(5, 2, torch.Generator().manual_seed(0), at_least=4)
    assert [len(batch) for batch in batches] == [2, 2, 1] * 2
    assert torch.cat(batches).bincount().tolist() == [2] * 5


def learner():
    with seeded(0):
        module = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.1), nn.Linear(8, 2))
    return BottomLearner(
        module, lambda module: passes.build_optimizer(module, "adam", 0.02), b"key"
    )


def test_a_restored_state_repeats_the_next_step_exactly(quick):
    first, second = learner(), learner()
    rows = torch.randn(50, 3, generator=torch.Generator().manual_seed(0))
    first.follow(rows, rows[:, :2], 0, 1.0)
    state = passes.training_state(first.module, first.optimizer)
    passes.load_training_state(second.module, second.optimizer, state)
    for each in (first, second):
        each.follow(rows, rows[:, 1:], 1, 1.0)
    assert not first.module[0].weight.equal(state["weights/0.weight"])
    assert first.module[0].weight.equal(second.module[0].weight)


@pytest.mark.parametrize("most_rows", [1000, 300])
def test_embeddings_move_against_the_gradient_even_from_a_sample(monkeypatch, most_rows):
    monkeypatch.setattr("flwr_vfl.learners.bottom._MOST_LOCAL_ROWS", most_rows)
    own, rows = learner(), torch.randn(1000, 3, generator=torch.Generator().manual_seed(0))
    before = passes.forward_frozen(own.module, rows)
    own.follow(rows, 1e-6 * rows[:, :2], 0, 1.0)
    moved = passes.forward_frozen(own.module, rows) - before
    assert torch.cosine_similarity(moved.flatten(), -rows[:, :2].flatten(), dim=0) > 0.9
