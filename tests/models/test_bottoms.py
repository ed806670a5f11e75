import pytest
import torch
from torch import nn

from flwr_vfl import VflError
from flwr_vfl.models.bottoms import BOTTOMS, mlp


@pytest.mark.parametrize("shape", [(1, 4, 4), (3, 7, 9)])
@pytest.mark.parametrize("name", BOTTOMS)
def test_every_weight_of_a_bottom_takes_part_whatever_the_images_size(name, shape):
    bottom = BOTTOMS[name](shape, 5)
    embeddings = bottom(torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)))
    embeddings.square().sum().backward()
    assert embeddings.shape == (3, 5)
    assert all(weight.grad is not None for weight in bottom.parameters())


@pytest.mark.parametrize("name", ["cnn", "resnet", "mixer"])
def test_an_image_bottom_refuses_columns(name):
    with pytest.raises(VflError, match=f"'{name}' bottom needs images"):
        BOTTOMS[name]((12,), 5)


def test_the_mlp_takes_its_layers_from_its_settings():
    bottom = mlp((2, 3), 5, hidden=[7], dropout=0.5)
    assert [m.weight.shape for m in bottom if isinstance(m, nn.Linear)] == [(7, 6), (5, 7)]
    assert [m.p for m in bottom if isinstance(m, nn.Dropout)] == [0.5]
