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
