"""Orthogonal clients: a secret rotation in front of a dense layer of any module.

The rotation becomes the layer's child ``rotation`` and runs as a forward pre-hook. So the layer
keeps its class and its parameters' names, and torch's fused transformer path, which reads
weights without calling their layer, stands aside.
"""

import copy
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from flwr_vfl.errors import InputError
from flwr_vfl.privacy.rotation import Rotation, draw_rotation
from flwr_vfl.randomness import derive_generator, derive_key

Position = Literal["input", "cut", "both"]


def rotate(
    module: nn.Module,
    example: Tensor,
    position: Position,
    key: bytes,
    *,
    outputs: int | None = None,
) -> nn.Module:
    """Return a copy of `module` that computes ``XU·W`` where it computed ``XW`` (Lemma 2).

    W stays as it was drawn, so a server that knows it recovers XU at best. Norms and inner
    products of the rows still leak, and a server that holds similar data is not hindered.

    Parameters
    ----------
    module : nn.Module
        An untrained bottom model, possibly a bare ``nn.Linear``. It is left as it is.
    example : Tensor
        A batch of inputs ``[n, ...]``, which shows the order in which the layers run.
    position : {"input", "cut", "both"}
        In front of the first dense layer, the last, or each. One layer is rotated only once.
    key : bytes
        The party's secret, 32 bytes.
    outputs : int, optional
        Widen the layer's input to this many columns and redraw its weights to match. With
        ``"both"`` this applies to the first layer.

    Raises
    ------
    InputError
        If the module has no dense layer at `position`, or `outputs` would narrow it.
    """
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
    and so protects nothing more. It shows that the messages cannot tell X from XU. For
    protection use `rotate`, which takes the same arguments.
    """
    rotated, layers = _copy_with_rotations(module, example, position, key, outputs)
    for layer, rotation in layers:
        # Torch stores Wᵀ, and (UᵀW)ᵀ = WᵀU.
        _replace_weight(layer, rotation(layer.weight.detach()))
    return rotated


def dense_positions(module: nn.Module, example: Tensor) -> set[str]:
    """Return those of ``"input"`` and ``"cut"`` at which `module` can be rotated."""
    return set(_find_dense_layers(module, example))


def dense_weights(module: nn.Module, example: Tensor, position: Position) -> list[nn.Parameter]:
    """Return the weights ``[out, in]`` of the layers at `position`, rotated or not, once each."""
    weights = [layer.weight for layer in _select_layers(module, example, position).values()]
    return [weight for weight in weights if isinstance(weight, nn.Parameter)]


def _copy_with_rotations(
    module: nn.Module, example: Tensor, position: Position, key: bytes, outputs: int | None
) -> tuple[nn.Module, list[tuple[nn.Linear, Rotation]]]:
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


def _select_layers(module: nn.Module, example: Tensor, position: Position) -> dict[str, nn.Linear]:
    if position not in ("input", "cut", "both"):
        raise InputError(f"A rotation cannot go at {position!r}. Choose from: input, cut, both.")
    layers = _find_dense_layers(module, example)
    if not layers:
        raise InputError(
            "The bottom model has no dense layer to rotate. End it with an nn.Linear and rotate "
            "at 'cut', or switch the rotation off."
        )
    if position != "cut" and "input" not in layers:
        raise InputError(
            "The bottom model has a convolution before its first dense layer, and rotating its "
            "input would scramble the neighbourhoods it relies on. Rotate at 'cut' instead."
        )
    if position != "both":
        return {position: layers[position]}
    return {"input": layers["input"]} if layers["input"] is layers["cut"] else layers


def _find_dense_layers(module: nn.Module, example: Tensor) -> dict[str, nn.Linear]:
    calls = _trace(module, example)
    dense = [layer for layer in calls if isinstance(layer, nn.Linear)]
    if not dense:
        return {}
    return {"input": dense[0], "cut": dense[-1]} if calls[0] is dense[0] else {"cut": dense[-1]}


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
