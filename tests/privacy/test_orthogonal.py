import copy

import pytest
import torch
from torch import nn

from flwr_vfl.errors import InputError
from flwr_vfl.privacy.orthogonal import (
    dense_positions,
    dense_weights,
    fold_rotations,
    rotate,
    rotate_equivalently,
)
from flwr_vfl.randomness import seeded

KEY = bytes(range(32))


@pytest.fixture(autouse=True)
def _seed():
    with seeded(0):
        yield


class Backwards(nn.Module):
    """Declares its layers in the opposite order to that in which they run."""

    def __init__(self):
        super().__init__()
        self.last = nn.Linear(8, 3)
        self.norm = nn.BatchNorm1d(8)
        self.first = nn.Linear(5, 8)
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        return self.last(input=self.norm(self.first(x)).tanh())


def rotated_layers(module):
    return {name for name, layer in module.named_modules() if hasattr(layer, "rotation")}


@pytest.mark.parametrize(
    ("position", "names"), [("input", ["first"]), ("cut", ["last"]), ("both", ["first", "last"])]
)
def test_layers_are_found_in_execution_order_and_keep_their_weights(position, names):
    module, x = Backwards(), torch.randn(6, 5)
    rotated = rotate(module, x, position, KEY)
    assert rotated_layers(rotated) == set(names)
    assert not rotated_layers(module)
    assert all(torch.equal(rotated.state_dict()[k], v) for k, v in module.state_dict().items())
    for model in (module, rotated):
        expected = [id(model.get_submodule(name).weight) for name in names]
        assert [id(weight) for weight in dense_weights(model, x, position)] == expected
    assert (rotated(x) - module(x)).abs().max() > 0.1


def test_tracing_leaves_statistics_and_modes_alone():
    module = Backwards()
    module.last.eval()
    for model in (rotate(module, torch.randn(1, 5), "both", KEY), module):
        assert model.norm.num_batches_tracked == 0
        assert (model.norm.training, model.last.training) == (True, False)


def test_a_known_bare_layer_gives_away_inner_products_but_not_rows():
    layer, x = nn.Linear(6, 6, bias=False).double(), torch.randn(20, 6).double()
    rotated = rotate(layer, x, "both", KEY)
    recovered = rotated(x) @ layer.weight.T.inverse()
    torch.testing.assert_close(recovered, rotated.rotation(x))
    torch.testing.assert_close(recovered @ recovered.T, x @ x.T)
    assert (recovered - x).square().mean() > 0.5
    assert len(dense_weights(rotated, x, "both")) == 1


def test_widening_redraws_the_first_layer_repeatably():
    module, x = Backwards(), torch.randn(6, 5)
    rotated = rotate(module, x, "both", KEY, outputs=7)
    assert (rotated.first.weight.shape, rotated.last.weight.shape) == ((8, 7), (3, 8))
    assert torch.equal(rotate(module, x, "both", KEY, outputs=7)(x), rotated(x))


@pytest.mark.parametrize("position", ["input", "cut", "both"])
@pytest.mark.parametrize("outputs", [None, 12])
def test_the_equivalent_pair_sends_the_same_activations_under_sgd(position, outputs):
    module, x, y = Backwards().double(), torch.randn(16, 5).double(), torch.randn(16, 3).double()
    rotated = rotate_equivalently(module, x, position, KEY, outputs=outputs)
    assert rotated_layers(rotated)
    for model in (module, rotated):
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)
        for _ in range(50):
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
    assert (rotated(x) - module(x)).abs().max() < 1e-10


def test_a_copy_uses_its_own_stored_rotation():
    module, x = Backwards(), torch.randn(6, 5)
    stored, other = rotate(module, x, "both", KEY), rotate(module, x, "both", bytes(32))
    restored = copy.deepcopy(other)
    restored.load_state_dict(stored.state_dict())
    assert torch.equal(restored(x), stored(x))
    assert not torch.allclose(other(x), stored(x))


def test_the_fused_transformer_path_does_not_skip_the_rotation():
    module = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    x = torch.randn(3, 4, 8)
    rotated = rotate(module, x, "cut", KEY)
    training = rotated(x)
    with torch.no_grad():
        torch.testing.assert_close(rotated.eval()(x), training)


def test_a_convolutional_bottom_rotates_at_the_cut_only():
    module = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.LazyLinear(4))
    x = torch.randn(2, 1, 5, 5)
    assert rotated_layers(rotate(module, x, "cut", KEY)) == {"2"}
    assert dense_positions(module, x) == {"cut"}
    for position in ("input", "both"):
        with pytest.raises(InputError, match="Rotate at 'cut' instead"):
            rotate(module, x, position, KEY)


def test_impossible_requests_say_what_to_do():
    x = torch.randn(2, 5)
    assert dense_positions(nn.Tanh(), x) == set()
    assert dense_positions(Backwards(), x) == {"input", "cut"}
    with pytest.raises(InputError, match=r"no dense layer.*End it with"):
        rotate(nn.Tanh(), x, "cut", KEY)
    with pytest.raises(InputError, match="already rotated"):
        rotate(rotate(Backwards(), x, "cut", KEY), x, "both", KEY)
    with pytest.raises(InputError, match="Choose from"):
        rotate(Backwards(), x, "middle", KEY)


@pytest.mark.parametrize("outputs", [None, 9])
def test_folded_rotations_give_the_same_embeddings_and_leave_the_module_alone(outputs):
    rows, plain = torch.randn(20, 5), nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3))
    module = rotate(plain, rows, "both", KEY, outputs=outputs)
    expected, folded = module(rows), fold_rotations(module)

    assert not any(hasattr(layer, "rotation") for layer in folded)
    torch.testing.assert_close(folded(rows), expected)
    assert torch.equal(module(rows), expected)


def test_a_layer_with_a_hook_of_its_own_is_not_folded():
    module = rotate(nn.Sequential(nn.Linear(5, 3)), key=KEY)
    module[0].register_forward_hook(lambda layer, inputs, outputs: 2 * outputs)
    assert fold_rotations(module)[0] is module[0]
