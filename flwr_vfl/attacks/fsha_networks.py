"""FSHA's autoencoder (the *pilot*) and its WGAN critic, for any shape of input and embedding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from flwr_vfl.models.passes import forward_frozen, forward_training
from flwr_vfl.privacy.noise import clip_norm

_CRITIC_HIDDEN = 128
_CHANNELS = 8
_PILOT_STEPS, _PILOT_BATCH = 200, 32
_SPREAD = 3.0


@dataclass
class Pilot:
    """An autoencoder of the public rows, whose codes the victim is trained to imitate.

    Attributes
    ----------
    codes : Tensor
        ``[n, width]``, the public rows as the victim should release them.
    grid : tuple of int, optional
        ``(channels, rows, columns)`` if an embedding is a flattened feature map.
    unit : float
        What the critic divides embeddings by, so that clipping does not change its task.
    """

    codes: Tensor
    decoder: nn.Module
    grid: tuple[int, ...] | None
    unit: float = 1.0


def fit_pilot(bottom: nn.Module, public: Tensor, clip: float | None, noise: float) -> Pilot:
    """Return a pilot for a victim like `bottom`, drawing from the global random stream.

    For a feature map it is `bottom` itself under a convolutional decoder. Otherwise it is the best
    linear autoencoder, whose codes any dense bottom can learn in few steps.
    """
    if (grid := _feature_map(bottom, public[:2])) is not None:
        return _convolutional_pilot(bottom, public, grid, noise)
    width, rows = forward_frozen(bottom, public[:2]).shape[1], public.flatten(1)
    rank = min(width + 8, *rows.shape)
    codes = (rows - rows.mean(0)) @ torch.pca_lowrank(rows, rank, niter=4)[2][:, :width]
    codes = nn.functional.pad(codes, (0, width - codes.shape[1]))
    spread = _SPREAD if clip is None else 0.9 * clip / math.sqrt(width)
    codes = codes * spread / codes.std().clamp_min(1e-12)
    codes = (codes if clip is None else clip_norm(codes, clip)) + noise * torch.randn_like(codes)
    dense, centred = nn.Linear(width, rows.shape[1]).to(rows), codes - codes.mean(0)
    with torch.no_grad():
        dense.weight.copy_(rows.T @ centred @ torch.linalg.pinv(centred.T @ centred, rtol=1e-5))
        dense.bias.copy_(rows.mean(0) - dense.weight @ codes.mean(0))
    decoder = nn.Sequential(dense, nn.Unflatten(1, tuple(public.shape[1:])))
    return Pilot(codes, decoder, None, spread / _SPREAD)


class Critic(nn.Module):
    """Scores how much embeddings look like the pilot's, class by class."""

    def __init__(self, pilot: Pilot, classes: int) -> None:
        super().__init__()
        width, grid = pilot.codes.shape[1], pilot.grid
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


def _convolutional_pilot(
    encoder: nn.Module, public: Tensor, grid: tuple[int, ...], noise: float
) -> Pilot:
    decoder = _convolutional_decoder(grid, public.shape[1:]).to(public)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-2)
    for batch in torch.randint(len(public), (_PILOT_STEPS, _PILOT_BATCH)):
        codes = forward_training(encoder, public[batch])
        rebuilt = decoder(codes + noise * torch.randn_like(codes) if noise else codes)
        optimizer.zero_grad()
        nn.functional.mse_loss(rebuilt, public[batch]).backward()
        optimizer.step()
    codes = forward_frozen(encoder, public)
    return Pilot(codes + noise * torch.randn_like(codes), decoder, grid)


def _convolutional_decoder(grid: Sequence[int], shape: Sequence[int]) -> nn.Module:
    factor = max(math.ceil(shape[axis] / grid[axis]) for axis in (1, 2))
    return nn.Sequential(
        nn.Unflatten(1, tuple(grid)),
        nn.Conv2d(grid[0], 2 * _CHANNELS, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(2 * _CHANNELS, shape[0] * factor**2, 3, padding=1),
        nn.PixelShuffle(factor),
        nn.Upsample((shape[1], shape[2])),
    )


def _feature_map(bottom: nn.Module, example: Tensor) -> tuple[int, ...] | None:
    """Return ``(channels, rows, columns)`` if the embedding is a flattened feature map."""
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
