"""The built-in bottom models. A bottom's factory takes one row's shape and the embedding width."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flwr_vfl.errors import InputError

DEFAULT_WIDTH = 16
_WIDE_INPUT = 32


def dense_stack(*sizes: int, dropout: float = 0.0) -> nn.Sequential:
    """Return dense layers of the given sizes, with a ReLU between each two."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        if layers:
            layers += [nn.ReLU(), nn.Dropout(dropout)] if dropout else [nn.ReLU()]
        layers.append(nn.Linear(inputs, outputs))
    return nn.Sequential(*layers)


def mlp(
    shape: Sequence[int], width: int, hidden: Sequence[int] | None = None, dropout: float = 0.0
) -> nn.Module:
    """Return a multi-layer perceptron on the flattened row, larger for inputs of many columns."""
    inputs = math.prod(shape)
    if hidden is None:
        hidden = (256, 128) if inputs > _WIDE_INPUT else (64, 64)
    return nn.Sequential(nn.Flatten(), *dense_stack(inputs, *hidden, width, dropout=dropout))


def cnn(shape: Sequence[int], width: int, channels: int = 64, hidden: int = 128) -> nn.Module:
    """Return the RVFR paper's CIFAR-10 bottom: one convolution and two dense layers (Table 1)."""
    depth, rows, columns = _image_shape(shape, "cnn")
    flat = channels * math.ceil(rows / 4) * math.ceil(columns / 4)
    return nn.Sequential(
        _ChannelsLast(),
        nn.Conv2d(depth, channels, 5, stride=2, padding=2),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        nn.Flatten(),
        *dense_stack(flat, hidden, width),
    )


class _ChannelsLast(nn.Module):
    """Changes no value. On a CPU, pooling is several times faster in this memory layout."""

    def forward(self, images: Tensor) -> Tensor:
        return images.to(memory_format=torch.channels_last)


def resnet(shape: Sequence[int], width: int, depth: int = 18) -> nn.Module:
    """Return torchvision's untrained ResNet of that depth, with a first layer for these images."""
    from torchvision.models import get_model

    channels, rows, columns = _image_shape(shape, "resnet")
    model: nn.Module = get_model(f"resnet{depth}", weights=None, num_classes=width)
    if max(rows, columns) <= 64:
        # The stock stem shrinks an image four times, which leaves nothing of a small one.
        model.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    else:
        model.conv1 = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    return model


class Mixer(nn.Module):
    """MLP-Mixer (Tolstikhin et al., 2021): dense layers across patches and across channels."""

    def __init__(
        self, shape: Sequence[int], width: int, patch: int = 4, hidden: int = 64, depth: int = 2
    ) -> None:
        super().__init__()
        channels, rows, columns = _image_shape(shape, "mixer")
        patches = math.ceil(rows / patch) * math.ceil(columns / patch)
        self.pad = nn.ZeroPad2d((0, -columns % patch, 0, -rows % patch))
        self.cut = nn.Unfold(patch, stride=patch)
        self.project = nn.Linear(channels * patch**2, hidden)
        self.blocks = nn.Sequential(*(_MixerBlock(patches, hidden) for _ in range(depth)))
        self.norm = nn.LayerNorm(hidden)
        self.output = nn.Linear(hidden, width)

    def forward(self, images: Tensor) -> Tensor:
        """Map ``[n, channels, rows, columns]`` to ``[n, width]``."""
        tokens = self.project(self.cut(self.pad(images)).mT)
        embeddings: Tensor = self.output(self.norm(self.blocks(tokens)).mean(1))
        return embeddings


class _MixerBlock(nn.Module):
    def __init__(self, patches: int, hidden: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(hidden), nn.LayerNorm(hidden)])
        self.across_patches, self.across_channels = (
            nn.Sequential(nn.Linear(size, 2 * hidden), nn.GELU(), nn.Linear(2 * hidden, size))
            for size in (patches, hidden)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.across_patches(self.norms[0](tokens).mT).mT
        return torch.add(tokens, self.across_channels(self.norms[1](tokens)))


def _image_shape(shape: Sequence[int], bottom: str) -> Sequence[int]:
    if len(shape) != 3:
        raise InputError(
            f"The '{bottom}' bottom needs images, and these rows are {math.prod(shape)} plain "
            "columns. Use the 'mlp' bottom, or give an .npz whose x has 3 or 4 dimensions."
        )
    return shape


BOTTOMS = {"mlp": mlp, "cnn": cnn, "resnet": resnet, "mixer": Mixer}
