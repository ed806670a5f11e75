import pytest
import torch
from torch import nn

from flwr_vfl import train
from flwr_vfl.clients.bottom import build_bottom
from flwr_vfl.clients.settings import PartySettings
from flwr_vfl.errors import InputError
from simulations.privacy.clients import one_conv, one_dense

IMAGES = torch.zeros(2, 1, 8, 8)


def built(**settings):
    return build_bottom(PartySettings.parse(settings, "the test"), IMAGES, bytes(32))


@pytest.mark.parametrize(
    ("bottom", "place"), [("mlp", 0), ("mixer", 0), ("cnn", -1), (one_dense, None)]
)
def test_built_in_bottoms_are_rotated_where_it_costs_nothing(bottom, place):
    dense = [layer for layer in built(bottom=bottom).modules() if isinstance(layer, nn.Linear)]
    rotated = [layer for layer in dense if hasattr(layer, "rotation")]
    assert rotated == ([] if place is None else [dense[place]])


def test_a_rotation_may_widen_and_not_narrow():
    assert built(rotation_width=100)[1].in_features == 100
    with pytest.raises(InputError, match="cannot narrow 64 columns to 10"):
        built(rotation_width=10)


@pytest.mark.usefixtures("quick")
def test_only_a_party_without_a_dense_layer_is_warned(digits, tmp_path):
    parties = {
        "bare": {"data": digits["parties"]["nw"], "bottom": one_conv},
        "dense": digits["parties"]["ne"],
    }
    metrics = train(
        **digits | {"parties": parties}, out=tmp_path, defense="none", rounds=1, schedule="epoch"
    )
    assert [note[:5] for note in metrics["notes"] if "no dense layer" in note] == ["bare:"]
