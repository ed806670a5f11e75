"""The decoder and the critic of a hijacking label holder, for any shape of row and embedding."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_HIDDEN = 256
_CRITIC_HIDDEN = 128
_CHANNELS = 16


def feature_map(bottom: nn.Module, example: Tensor) -> tuple[int, ...] | None:
    """Return ``(channels, rows, columns)`` if the embedding is a flattened picture."""
    shapes: list[tuple[int, ...]] = []
    handles = [
        layer.register_forward_hook(lambda _, __, output: shapes.append(tuple(output.shape[1:])))
        for layer in bottom.modules()
        if isinstance(layer, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d | nn.Linear)
    ]
    with torch.no_grad():
        width = bottom.eval()(example).shape[1]
    for handle in handles:
        handle.remove()
    is_picture = shapes and example.ndim == 4 and len(shapes[-1]) == 3
    return shapes[-1] if is_picture and math.prod(shapes[-1]) == width else None


def build_decoder(width: int, grid: Sequence[int] | None, shape: Sequence[int]) -> nn.Module:
    """Return a network from embeddings to rows of `shape`, convolutional for a feature map."""
    if grid is None:
        return nn.Sequential(
            nn.Linear(width, _HIDDEN),
            nn.ReLU(),
            nn.Linear(_HIDDEN, math.prod(shape)),
            nn.Unflatten(1, tuple(shape)),
        )
    factor = max(math.ceil(shape[axis] / grid[axis]) for axis in (1, 2))
    return nn.Sequential(
        nn.Unflatten(1, tuple(grid)),
        nn.Conv2d(grid[0], _CHANNELS, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(_CHANNELS, shape[0] * factor**2, 3, padding=1),
        nn.PixelShuffle(factor),
        nn.Upsample((shape[1], shape[2])),
    )


class Critic(nn.Module):
    """Scores how much embeddings look like the pilot's, class by class."""

    def __init__(self, width: int, grid: Sequence[int] | None, classes: int) -> None:
        super().__init__()
        first: list[nn.Module] = []
        if grid is not None:
            first = [
                nn.Unflatten(1, tuple(grid)),
                nn.Conv2d(grid[0], _CHANNELS, 3, stride=2, padding=1),
                nn.LeakyReLU(0.2),
                nn.Flatten(),
            ]
            width = _CHANNELS * math.ceil(grid[1] / 2) * math.ceil(grid[2] / 2)
        self.first = nn.Sequential(*first, nn.Linear(width, _CRITIC_HIDDEN))
        self.shift = nn.Embedding(classes, _CRITIC_HIDDEN)
        nn.init.normal_(self.shift.weight, std=0.1)
        self.rest = nn.Sequential(
            nn.LeakyReLU(0.2),
            nn.Linear(_CRITIC_HIDDEN, _CRITIC_HIDDEN),
            nn.LeakyReLU(0.2),
            nn.Linear(_CRITIC_HIDDEN, classes),
        )

    def forward(self, embeddings: Tensor, classes: Tensor) -> Tensor:
        """Map ``[n, width]`` and ``[n]`` to ``[n]``."""
        scores: Tensor = self.rest(self.first(embeddings) + self.shift(classes))
        return scores.gather(1, classes[:, None])[:, 0]
