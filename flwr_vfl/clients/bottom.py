"""Build a party's bottom and optimiser from its settings and its secret."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from flwr_vfl.clients.limits import NormClip
from flwr_vfl.clients.settings import PartySettings
from flwr_vfl.errors import InputError
from flwr_vfl.learners.bottom import BottomLearner
from flwr_vfl.models.bottoms import BOTTOMS, DEFAULT_WIDTH
from flwr_vfl.models.passes import build_optimizer, check_trainable, output_width
from flwr_vfl.privacy.decorrelation import distance_correlation
from flwr_vfl.privacy.invariant_adam import InvariantAdam
from flwr_vfl.privacy.orthogonal import dense_positions, dense_weights, rotate
from flwr_vfl.randomness import derive_key, derive_seed, seeded

# A user's own module may be pretrained, which a rotation would undo, so it must ask for one.
_AUTOMATIC: dict[object, Literal["input", "cut"]] = {
    "mlp": "input",
    "mixer": "input",
    "cnn": "cut",
    "resnet": "cut",
}
_DECORRELATION_ROWS = 256
_QUIET_START = 0.1
_CLIPPED_SPREAD, _CONVOLUTION_SPREAD = 0.3, 2.0


def build_bottom(
    settings: PartySettings,
    example: Tensor,
    secret: bytes,
    preprocessing: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Return the untrained bottom for rows like `example`: rotated, and clipped if so set.

    The party's own module gets int64 if `preprocessing` is that of a raw array of integers.
    """
    shape = tuple(example.shape[1:])
    with seeded(derive_seed(secret, "bottom")):
        width = settings.width or DEFAULT_WIDTH
        bottom = settings.bottom.build(nn.Module, shape, width, built_in=BOTTOMS).to(example)
        is_own = not (isinstance(settings.bottom.use, str) and settings.bottom.use in BOTTOMS)
        array = (preprocessing or {}).get("array") or {}
        if is_own and array.get("integers"):
            bottom = _OnIntegers(bottom)
        _check_input(bottom, example)
        check_trainable(bottom, "bottom")
        position = rotation_position(settings)
        if position != "none":
            key = derive_key(secret, "rotation")
            bottom = rotate(bottom, example, position, key, outputs=settings.rotation_width)
        elif settings.rotation_width:
            raise InputError(
                "'rotation_width' needs a rotation. Set 'rotation', or remove it.", key="rotation"
            )
    if settings.noise and not is_own:
        # Random initial weights send a sketch of the whole row, which training does not erase and
        # many rounds average clear of the noise. Starting near zero sends only what is learnt.
        last = [layer for layer in bottom.modules() if isinstance(layer, nn.Linear)][-1]
        for parameter in last.parameters():
            parameter.data *= _QUIET_START
    if settings.clip is not None:
        bottom = nn.Sequential(bottom, NormClip(settings.clip))
    return bottom.to(example)


class _OnIntegers(nn.Module):
    """Rows are stored as floats, which hold these integers exactly."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, rows: Tensor) -> Tensor:
        outputs: Tensor = self.module(rows.round().long())
        return outputs


def _check_input(bottom: nn.Module, example: Tensor) -> None:
    try:
        output_width(bottom, example, "bottom")
    except InputError as error:
        looks_up = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in bottom.modules())
        if not looks_up or isinstance(bottom, _OnIntegers):
            raise
        raise InputError(
            f"{error} An Embedding needs an array of integers that is not scaled: set "
            'columns = { x = "raw" }.',
            key="columns",
        ) from error


def rotation_position(settings: PartySettings) -> Literal["input", "cut", "both", "none"]:
    """Return where these settings put the rotation."""
    if settings.rotation != "auto":
        return settings.rotation
    use = settings.bottom.use
    return _AUTOMATIC.get(use, "none") if isinstance(use, str) else "none"


def build_learner(
    settings: PartySettings, bottom: nn.Module, example: Tensor, key: bytes
) -> BottomLearner:
    """Return what trains `bottom`, with the optimiser and the penalty that the settings name."""
    optimizer = partial(_optimizer, settings, example=example)
    learner = BottomLearner(bottom, optimizer, key, _penalty(settings))
    if any(isinstance(layer, _ConvNd) for layer in bottom.modules()):
        learner.min_spread = _CONVOLUTION_SPREAD
    if settings.clip:
        # Shorter steps from a quiet start would never rise above the noise.
        within = _CLIPPED_SPREAD * settings.clip
        learner.min_spread = within if settings.noise else min(within, learner.min_spread)
    return learner


def _optimizer(
    settings: PartySettings, bottom: nn.Module, example: Tensor
) -> torch.optim.Optimizer:
    if settings.optimizer != "invariant-adam":
        return build_optimizer(bottom, settings.optimizer, settings.learning_rate)
    possible = dense_positions(bottom, example)
    position: Literal["both", "cut"] = "both" if "input" in possible else "cut"
    shared = dense_weights(bottom, example, position) if possible else []
    return InvariantAdam(bottom.parameters(), shared, lr=settings.learning_rate)


def _penalty(settings: PartySettings) -> Callable[[Tensor, Tensor], Tensor] | None:
    def penalty(inputs: Tensor, embeddings: Tensor) -> Tensor:
        # The cost is quadratic in the rows, and batches are shuffled, so a part is as good.
        part = slice(_DECORRELATION_ROWS)
        correlation = distance_correlation(inputs[part].flatten(1), embeddings[part])
        return settings.decorrelation * correlation

    return penalty if settings.decorrelation else None


def exposure_warning(bottom: nn.Module) -> str | None:
    """Return a warning for the owner of a bottom that the published attacks invert."""
    if any(isinstance(layer, nn.Linear) for layer in bottom.modules()):
        return None
    return (
        "This bottom has no dense layer, so it cannot be rotated, and the label holder can "
        "reconstruct its inputs without any data of its own. End it with nn.Linear."
    )
