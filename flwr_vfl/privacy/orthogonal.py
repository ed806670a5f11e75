"""Orthogonal clients (Semenov et al., 2024): a secret rotation in front of a dense layer.

The rotation becomes the layer's child ``rotation`` and runs as a forward pre-hook. So the layer
keeps its class and its parameters' names. The hook also disables torch's fused transformer path,
which would read the weights without calling the layer.
"""

import copy
import secrets
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from flwr_vfl.errors import InputError
from flwr_vfl.privacy.rotation import HaarRotation, Rotation, draw_rotation
from flwr_vfl.randomness import derive_generator, derive_key

Position = Literal["input", "cut", "both"]


def rotate(
    module: nn.Module,
    example: Tensor | None = None,
    position: Position | None = None,
    key: bytes | None = None,
    *,
    outputs: int | None = None,
) -> nn.Module:
    """Return a copy of `module` that computes ``XU·W`` where it computed ``XW`` (Lemma 2).

    U is a secret orthogonal matrix, and W keeps its value, so a server that knows W recovers XU
    at best. Norms and inner products of the rows still leak, and a server that holds similar data
    is not hindered.

    U is a buffer of the copy. ``load_state_dict`` therefore restores it whatever `key` was given,
    and the state dict must stay private.

    Parameters
    ----------
    module : nn.Module
        An untrained model, possibly a bare ``nn.Linear``. It is not changed, so build the
        optimiser from the returned copy.
    example : Tensor, optional
        A batch of inputs ``[n, ...]``, which is run once to find the order of the layers. An
        ``nn.Sequential`` of ordinary layers needs none.
    position : {"input", "cut", "both"}, optional
        In front of the first ``nn.Linear``, the last, or each. One layer is rotated only once. The
        default is ``"input"``, or ``"cut"`` if a convolution runs before the first ``nn.Linear``.
    key : bytes, optional
        A secret that determines U, such as 32 random bytes. By default the operating system
        draws one, and ``torch.manual_seed`` has no effect on it.
    outputs : int, optional
        Widen the layer's input to this many columns and redraw its weights to match. With
        ``"both"`` this applies to the first layer.

    Raises
    ------
    InputError
        If the module has no dense layer at `position`, if the order of its layers needs an
        `example`, or if `outputs` would narrow the layer.
    """
    key = secrets.token_bytes(32) if key is None else key
    rotated, layers = _copy_with_rotations(module, example, position, key, outputs)
    for layer, rotation in layers:
        if rotation.outputs > rotation.features:
            # Widening keeps the rows' norms, so the old fan-in keeps the activations' scale.
            bound = rotation.features**-0.5
            weight = torch.empty(layer.out_features, rotation.outputs, dtype=layer.weight.dtype)
            weight.uniform_(-bound, bound, generator=derive_generator(key, "widened weights"))
            _replace_weight(layer, weight)
    return rotated


def rotate_equivalently(
    module: nn.Module,
    example: Tensor,
    position: Position,
    key: bytes,
    *,
    outputs: int | None = None,
) -> nn.Module:
    """Return a copy of `module` with the pair ``{XU, UᵀW}`` in place of ``{X, W}`` (Lemma 1).

    It sends exactly what the unrotated model sends, at every step of SGD or `InvariantAdam`,
    and so adds no protection. It shows that X and XU cannot be distinguished from the messages.
    For protection use `rotate`, which documents the arguments.
    """
    rotated, layers = _copy_with_rotations(module, example, position, key, outputs)
    for layer, rotation in layers:
        # Torch stores Wᵀ, and (UᵀW)ᵀ = WᵀU.
        _replace_weight(layer, rotation(layer.weight.detach()))
    return rotated


def fold_rotations(module: nn.Module) -> nn.Module:
    """Return a module that computes ``X·UW`` where `module` computes ``XU·W``, up to rounding.

    It saves rotating every row of a large evaluation pass, and is not for training. Only the
    plain dense layers of a plain ``nn.Sequential`` are replaced, and the others are shared.
    """
    if type(module) is not nn.Sequential or module._forward_hooks or module._forward_pre_hooks:
        return module
    return nn.Sequential(*map(_folded, module))


def _folded(layer: nn.Module) -> nn.Module:
    rotation = getattr(layer, "rotation", None)
    is_plain = len(layer._forward_pre_hooks) == 1 and not layer._forward_hooks
    if type(layer) is not nn.Linear or not isinstance(rotation, HaarRotation) or not is_plain:
        return layer
    folded = nn.Linear(rotation.features, layer.out_features, bias=False, device="meta")
    folded.weight, folded.bias = nn.Parameter(rotation.inverse(layer.weight.detach())), layer.bias
    return folded


def dense_positions(module: nn.Module, example: Tensor) -> set[str]:
    """Return those of ``"input"`` and ``"cut"`` at which `module` can be rotated."""
    return set(_find_dense_layers(module, example))


def dense_weights(module: nn.Module, example: Tensor, position: Position) -> list[nn.Parameter]:
    """Return the weights ``[out, in]`` of the layers at `position`, rotated or not, once each."""
    weights = [layer.weight for layer in _select_layers(module, example, position).values()]
    return [weight for weight in weights if isinstance(weight, nn.Parameter)]


def _copy_with_rotations(
    module: nn.Module,
    example: Tensor | None,
    position: Position | None,
    key: bytes,
    outputs: int | None,
) -> tuple[nn.Module, list[tuple[nn.Linear, Rotation]]]:
    if not isinstance(key, bytes | bytearray) or not key:
        raise InputError(
            "The key must be secret bytes, such as secrets.token_bytes(32). Leave it out to have "
            "one drawn."
        )
    # Tracing comes first, as it gives lazy layers their shapes and weights.
    selected = _select_layers(module, example, position)
    rotated, selected = copy.deepcopy((module, selected))
    layers: list[tuple[nn.Linear, Rotation]] = []
    for place, layer in selected.items():
        if hasattr(layer, "rotation"):
            raise InputError(f"The {place} layer is already rotated. Pass the unrotated model.")
        rotation = draw_rotation(
            layer.in_features,
            derive_key(key, "position", place),
            outputs=None if layers else outputs,
            dtype=layer.weight.dtype,
        )
        layer.add_module("rotation", rotation.to(layer.weight.device))
        layer.register_forward_pre_hook(_rotate_input, with_kwargs=True)
        layers.append((layer, rotation))
    return rotated, layers


def _rotate_input(
    layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    rotation = layer.get_submodule("rotation")
    if args:
        return (rotation(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "input": rotation(kwargs["input"])}


def _replace_weight(layer: nn.Linear, weight: Tensor) -> None:
    layer.weight = nn.Parameter(weight.to(layer.weight).contiguous(), layer.weight.requires_grad)
    layer.in_features = weight.shape[1]


def _select_layers(
    module: nn.Module, example: Tensor | None, position: Position | None
) -> dict[str, nn.Linear]:
    if position not in (None, "input", "cut", "both"):
        raise InputError(f"A rotation cannot go at {position!r}. Choose from: input, cut, both.")
    layers = _find_dense_layers(module, example)
    if not layers:
        raise InputError(
            "The bottom model has no dense layer to rotate. End it with an nn.Linear and rotate "
            "at 'cut', or switch the rotation off."
        )
    position = position or ("input" if "input" in layers else "cut")
    if position != "cut" and "input" not in layers:
        raise InputError(
            "The bottom model has a convolution before its first dense layer, and rotating its "
            "input would scramble the neighbourhoods it relies on. Rotate at 'cut' instead."
        )
    if position != "both":
        return {position: layers[position]}
    return {"input": layers["input"]} if layers["input"] is layers["cut"] else layers


def _find_dense_layers(module: nn.Module, example: Tensor | None) -> dict[str, nn.Linear]:
    if not isinstance(module, nn.Module):
        raise InputError(f"Expected an instance of torch.nn.Module, not {type(module).__name__}.")
    if isinstance(example, str | bytes):
        raise InputError(
            "The second argument is a batch of inputs. Name the others, as in "
            "rotate(module, position='cut')."
        )
    calls = _sequential_layers(module) if example is None else _trace(module, example)
    dense = [layer for layer in calls if isinstance(layer, nn.Linear)]
    if not dense:
        return {}
    return {"input": dense[0], "cut": dense[-1]} if calls[0] is dense[0] else {"cut": dense[-1]}


def _sequential_layers(module: nn.Module) -> list[nn.Module]:
    """Return the dense and convolutional layers in order, where the structure alone fixes it.

    Any other module may declare its layers in one order and call them in another, or never.
    """
    if type(module).forward is nn.Sequential.forward and isinstance(module, nn.Sequential):
        return [layer for child in module for layer in _sequential_layers(child)]
    layers: list[nn.Module] = [m for m in module.modules() if isinstance(m, nn.Linear | _ConvNd)]
    if layers not in ([], [module]) or any(map(nn.parameter.is_lazy, module.parameters())):
        raise InputError(
            f"{type(module).__name__} has to run once to show its layers. Pass a batch of inputs, "
            "as in rotate(module, x[:2])."
        )
    return layers


def _trace(module: nn.Module, example: Tensor) -> list[nn.Module]:
    """Return the dense and convolutional layers in the order in which they run."""
    calls: list[nn.Module] = []
    modes = {layer: layer.training for layer in module.modules()}
    handles = [
        layer.register_forward_pre_hook(lambda called, _: calls.append(called))
        for layer in modes
        if isinstance(layer, nn.Linear | _ConvNd)
    ]
    try:
        # In evaluation mode BatchNorm keeps its statistics and dropout draws no random numbers.
        with torch.no_grad():
            module.eval()(example)
    finally:
        for handle in handles:
            handle.remove()
        for layer, training in modes.items():
            layer.training = training
    return calls
