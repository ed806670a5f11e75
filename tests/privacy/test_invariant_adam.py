import copy

import pytest
import torch
from torch import nn

from flwr_vfl.privacy.invariant_adam import InvariantAdam
from flwr_vfl.privacy.orthogonal import dense_weights, rotate_equivalently
from flwr_vfl.randomness import seeded

KEY = bytes(range(32))


@pytest.fixture
def problem():
    with seeded(0):
        module = nn.Sequential(nn.Linear(6, 10), nn.ReLU(), nn.Linear(10, 3)).double()
        return module, torch.randn(40, 6).double(), torch.randn(40, 3).double()


def train(module, optimizer, x, y, steps):
    """Return the activations at every step."""
    sent = []
    for _ in range(steps):
        optimizer.zero_grad()
        sent.append(module(x))
        (sent[-1] - y).square().mean().backward()
        optimizer.step()
    return torch.stack(sent).detach()


@pytest.mark.parametrize("position", ["input", "cut", "both"])
def test_the_protocol_is_invariant_where_stock_adam_is_not(problem, position):
    module, x, y = problem

    def deviation(make_optimizer):
        pair = copy.deepcopy(module), rotate_equivalently(module, x, position, KEY)
        plain, rotated = (train(model, make_optimizer(model), x, y, 80) for model in pair)
        assert (plain[-1] - y).square().mean() < 0.7 * (plain[0] - y).square().mean()
        return (plain - rotated).abs().max()

    def invariant(model):
        shared = dense_weights(model, x, position)
        return InvariantAdam(model.parameters(), shared, lr=0.01, weight_decay=1e-3)

    assert deviation(invariant) <= 1e-10
    assert deviation(lambda model: torch.optim.Adam(model.parameters(), lr=0.01)) > 1e-2


def test_without_shared_weights_it_is_stock_adam(problem):
    module, x, y = problem
    twin = copy.deepcopy(module)
    settings = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.1}
    ours = train(module, InvariantAdam(module.parameters(), [], **settings), x, y, 30)
    stock = train(twin, torch.optim.Adam(twin.parameters(), **settings), x, y, 30)
    assert (ours - stock).abs().max() < 1e-12


def test_training_resumes_exactly_from_a_state_of_tensors(problem):
    module, x, y = problem
    optimizer = InvariantAdam(module.parameters(), [module[0].weight])
    train(module, optimizer, x, y, 5)
    twin, saved = copy.deepcopy((module, optimizer.state_dict()))
    assert all(torch.is_tensor(v) for state in saved["state"].values() for v in state.values())
    resumed = InvariantAdam(twin.parameters(), [twin[0].weight])
    resumed.load_state_dict(saved)
    copied = train(*copy.deepcopy((module, optimizer)), x, y, 5)
    expected = train(module, optimizer, x, y, 5)
    assert torch.equal(train(twin, resumed, x, y, 5), expected)
    assert torch.equal(copied, expected)


def test_weights_of_another_model_are_refused(problem):
    module, _, _ = problem
    with pytest.raises(ValueError, match="among the optimised"):
        InvariantAdam(module.parameters(), [copy.deepcopy(module)[0].weight])


def test_stock_adam_reaches_the_same_least_squares_optimum_by_different_paths(problem):
    _, x, y = problem
    with seeded(1):
        layer = nn.Linear(6, 3, bias=False).double()
    pair = layer, rotate_equivalently(layer, x, "input", KEY)
    plain, rotated = (train(m, torch.optim.Adam(m.parameters(), 0.01), x, y, 400) for m in pair)
    optimum = x @ torch.linalg.lstsq(x, y).solution
    assert (plain - rotated).abs().max() > 1e-2
    assert (plain[-1] - optimum).abs().max() < 1e-6
    assert (rotated[-1] - optimum).abs().max() < 1e-6
