import copy
import subprocess
import sys

import pytest
import torch
from flwr.app import ArrayRecord
from torch import nn

from flwr_vfl import VflError, privacy
from flwr_vfl.privacy import InvariantAdam, rotate
from flwr_vfl.privacy.orthogonal import rotate_equivalently
from flwr_vfl.randomness import seeded

KEY = bytes(range(32))


@pytest.fixture(autouse=True)
def _seed():
    with seeded(0):
        yield


def mlp(features=6):
    return nn.Sequential(nn.Sequential(nn.Linear(features, 16), nn.ReLU()), nn.Linear(16, 2))


class Reversed(nn.Sequential):
    def forward(self, x):
        return self[0](self[1](x))


def rotated_layers(module):
    return [name for name, layer in module.named_modules() if hasattr(layer, "rotation")]


def train(model, optimizer, x, y, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


def test_a_rotated_model_learns_with_no_other_argument():
    x, model = torch.randn(64, 6), rotate(mlp())
    assert rotated_layers(model) == ["0.0"]
    assert train(model, InvariantAdam(model.parameters(), lr=0.02), x, x[:, :2], 150) < 0.02


def test_the_default_key_does_not_come_from_torchs_seed():
    def matrix(**arguments):
        with seeded(1):
            return rotate(nn.Linear(6, 2), **arguments).rotation.matrix

    assert not torch.allclose(matrix(), matrix())
    assert torch.equal(matrix(key=KEY), matrix(key=KEY))


def test_the_defaults_equal_the_explicit_call():
    module, x = mlp(), torch.randn(4, 6)
    assert torch.equal(rotate(module, key=KEY)(x), rotate(module, x, "input", KEY)(x))
    cnn = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(18, 8), nn.Linear(8, 4))
    assert rotated_layers(rotate(cnn)) == ["3"]


@pytest.mark.parametrize(
    ("build", "first"),
    [
        (lambda: Reversed(nn.Linear(4, 2), nn.Linear(6, 4)), "1"),
        (lambda: nn.Sequential(nn.LazyLinear(2)), "0"),
    ],
)
def test_the_order_of_layers_is_never_guessed(build, first):
    with pytest.raises(VflError, match="Pass a batch of inputs"):
        rotate(build())
    assert rotated_layers(rotate(build(), torch.randn(2, 6))) == [first]


@pytest.mark.parametrize(("features", "outputs"), [(6, None), (6, 9), (1100, None)])
def test_flowers_state_restores_the_rotation_without_the_key(features, outputs):
    first, second = (rotate(mlp(features), outputs=outputs) for _ in range(2))
    second.load_state_dict(ArrayRecord(first.state_dict()).to_torch_state_dict())
    x = torch.randn(3, features)
    assert torch.equal(second(x), first(x))


@pytest.mark.parametrize("position", ["input", "cut", "both"])
def test_the_default_optimiser_is_invariant_at_any_position(position):
    module, x = mlp().double(), torch.randn(32, 6).double()
    pair = copy.deepcopy(module), rotate_equivalently(module, x, position, KEY)
    for model in pair:
        train(model, InvariantAdam(model.parameters(), lr=0.01), x, x[:, :2], 30)
    assert (pair[0](x) - module(x)).abs().max() > 0.1
    assert (pair[0](x) - pair[1](x)).abs().max() < 1e-10


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rotate(nn.Linear), VflError, "instance of torch.nn.Module"),
        (lambda: rotate(mlp(), "cut"), VflError, "position='cut'"),
        (lambda: rotate(mlp(), key=42), VflError, "secret bytes"),
        (lambda: rotate(mlp(), key=b""), VflError, "secret bytes"),
        (lambda: InvariantAdam(mlp()), TypeError, r"module\.parameters"),
        (lambda: InvariantAdam(mlp().parameters(), 0.01), TypeError, "lr="),
    ],
)
def test_a_likely_mistake_says_what_to_write(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_sparse_gradients_are_refused():
    table = nn.Embedding(4, 2, sparse=True)
    with pytest.raises(RuntimeError, match="dense, real gradients"):
        train(table, InvariantAdam(table.parameters()), torch.arange(4), 0, 1)


@pytest.mark.slow
def test_both_are_listed_and_import_neither_flower_nor_the_readers():
    assert {"rotate", "InvariantAdam"} <= set(dir(privacy))
    script = (
        "import sys, flwr_vfl.privacy; assert 'torch' not in sys.modules;"
        "from flwr_vfl.privacy import rotate, InvariantAdam;"
        "assert not {'flwr', 'pandas', 'pyarrow', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
