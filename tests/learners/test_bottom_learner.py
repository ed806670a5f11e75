import pytest
import torch
from torch import nn

from flwr_vfl.learners.bottom import BottomLearner
from flwr_vfl.models.bottoms import cnn, mlp
from flwr_vfl.models.passes import build_optimizer, forward_frozen
from flwr_vfl.randomness import seeded

IMAGES = torch.randn(400, 1, 4, 4, generator=torch.Generator().manual_seed(0))
# The second direction is a tenth as strong as the first.
GRADIENT = torch.stack([IMAGES[:, 0, 1, 1], 0.1 * IMAGES[:, 0, 2, 2]], dim=1)


def moved(bottom, known=False):
    with seeded(0):
        module: nn.Module = bottom(IMAGES.shape[1:], 2)
    before = forward_frozen(module, IMAGES)
    learner = BottomLearner(module, lambda module: build_optimizer(module, "adam", 3e-3), b"key")
    learner.follow(IMAGES, GRADIENT, 0, 1.0, before if known else None)
    return forward_frozen(module, IMAGES) - before


@pytest.mark.parametrize("most_rows", [400, 300])
def test_embeddings_that_are_known_change_nothing(monkeypatch, quick, most_rows):
    monkeypatch.setattr("flwr_vfl.learners.bottom._MOST_LOCAL_ROWS", most_rows)
    torch.testing.assert_close(moved(mlp, known=True), moved(mlp))


@pytest.mark.parametrize("bottom", [mlp, cnn])
def test_a_bottom_follows_weak_directions_about_as_far_as_strong_ones(bottom):
    strong, weak = -(moved(bottom) * GRADIENT).mean(0) / GRADIENT.std(0)
    assert 0 < 0.5 * strong < weak


def learner_of(columns, width=2):
    with seeded(0):
        module = mlp([columns], width)
    return BottomLearner(module, lambda module: build_optimizer(module, "adam", 3e-3), b"key")


def test_of_many_fitted_rows_a_sample_is_trained_on_with_all_the_others():
    inputs = torch.randn(50_000, 2, generator=torch.Generator().manual_seed(0))
    is_wrong = inputs[:, 0] > 2
    learner, seen = learner_of(2), []
    before = learner.embed(inputs)
    learner.module.register_forward_pre_hook(lambda _, batch: seen.append(batch[0]))
    learner.follow(inputs, is_wrong[:, None] * torch.ones(2), 1, 1.0, before)

    trained = torch.cat(seen)
    assert (trained[:, 0] > 2).sum() == is_wrong.sum()
    assert len(trained) == pytest.approx(11_000, rel=0.05)
    moves = (learner.embed(inputs) - before).mean(1)
    assert moves[is_wrong].mean() < -5 * moves[~is_wrong].abs().mean()


def test_a_bottom_that_could_only_memorise_stays_as_it_is():
    generator = torch.Generator().manual_seed(0)
    inputs, noise = (torch.randn(600, width, generator=generator) for width in (40, 2))
    gradient = noise - inputs @ torch.linalg.lstsq(inputs, noise).solution
    learner = learner_of(40)
    before = learner.embed(inputs)
    learner.follow(inputs, gradient, 0, 1.0)

    assert learner.regularised
    assert torch.equal(learner.embed(inputs), before)
