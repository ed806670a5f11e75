"""The rules that a label holder's hook must keep, in the spirit of scikit-learn's checks."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from flwr_vfl.hooks.server import Blocks, Hook, HookContext, Phase, join, masked
from flwr_vfl.testing.fixtures import make_context, planted_embeddings

_ROWS, _NEW_ROWS, _CLASSES = 240, 48, 3


def check_hook(hook: Hook | type[Hook]) -> None:
    """Raise `AssertionError`, saying which rule `hook` breaks. The hook itself is not changed.

    A copy is trained, fitted and asked to predict on planted embeddings of four parties and three
    classes, after any stages that it requires. The rules:

    - Its teams name each party once.
    - Every method returns finite tensors of the shapes that it was given.
    - No method changes its inputs or the context's tensors in place.
    - What a masked block holds has no effect on the other blocks, the scores or the suspects.
    - A fresh copy with the saved state gives the same predictions.
    """
    unfitted = hook() if isinstance(hook, type) else hook
    if not isinstance(unfitted, Hook):
        raise AssertionError(f"{type(unfitted).__name__} must be a subclass of flwr_vfl.Hook.")
    name, (blocks, targets) = type(unfitted).__name__, planted_embeddings(_ROWS, classes=_CLASSES)
    stages, mask = _with_stages(unfitted), _some_absent(_ROWS)
    _check_teams(stages[-1], list(blocks))
    _check_training(stages[-1], masked(blocks, mask), targets, mask)
    _saved(stages[-1])
    drew = _fit(stages, blocks, targets, mask)

    restored = [*stages[:-1], copy.deepcopy(unfitted)]
    if state := _saved(stages[-1]):
        restored[-1].load_state_dict(state)
    expected = _predictions(stages)
    rule = f"{name} predicts otherwise after a save and load"
    try:
        _require(_same(_predictions(restored), expected), rule)
    except Exception as error:
        raise AssertionError(f"{rule}. Put all that it learns into its state_dict.") from error

    rule = f"{name} lets a masked block have an effect. Use context.mask to leave such blocks out"
    _require(_same(_predictions(stages, in_masked_blocks=7.0), expected), f"{rule}.")
    if not drew:
        # More rows would change the draws of a random fit, so only others can be compared.
        refitted = _with_stages(unfitted)
        _fit(refitted, blocks, targets, mask, masked_rows=_ROWS)
        _require(_same(_predictions(refitted), expected), f"{rule} of its fit.")


def _with_stages(hook: Hook) -> list[Hook]:
    earlier = [stage for required in hook.requires() for stage in _with_stages(required)]
    return [*earlier, copy.deepcopy(hook)]


def _some_absent(rows: int) -> Tensor:
    """Return a mask of four parties in which every fifth row lacks one of them."""
    return torch.arange(rows)[:, None] % 20 != 5 * torch.arange(4)


def _check_teams(hook: Hook, parties: list[str]) -> None:
    teams = hook.teams(parties) or [parties]
    is_partition = all(teams) and sorted(name for team in teams for name in team) == parties
    _require(is_partition, f"{type(hook).__name__}.teams must name each party exactly once.")


def _check_training(hook: Hook, blocks: Blocks, targets: Tensor, mask: Tensor) -> None:
    context = make_context(blocks, "train", targets, mask=mask)
    _call(hook, "on_embeddings", blocks, context)
    _call(hook, "on_gradients", {party: 0.01 * block for party, block in blocks.items()}, context)


def _fit(
    stages: Sequence[Hook], blocks: Blocks, targets: Tensor, mask: Tensor, masked_rows: int = 0
) -> bool:
    """Fit and calibrate, with further training rows that are all masked. Return if it drew."""
    held_out = make_context(blocks, "fit").is_validation
    rows = torch.cat([torch.zeros(masked_rows, dtype=torch.long), torch.arange(len(mask))])
    present = mask[rows] & (torch.arange(len(rows)) >= masked_rows)[:, None]
    sent = masked({party: block[rows] for party, block in blocks.items()}, present)
    context = make_context(sent, "fit", targets[rows], mask=present, is_validation=held_out[rows])
    before = context.generator.get_state(), torch.get_rng_state()
    _features(stages, sent, context)
    after = context.generator.get_state(), torch.get_rng_state()
    validation = {party: block[held_out] for party, block in blocks.items()}
    _predict(
        stages, masked(validation, mask[held_out]), mask[held_out], targets[held_out], "calibrate"
    )
    return not all(map(torch.equal, before, after))


def _predictions(stages: Sequence[Hook], in_masked_blocks: float = 0.0) -> list[Tensor]:
    """Return all that a prediction gives for the blocks that are present. Some rows have a lie."""
    blocks, targets = planted_embeddings(_NEW_ROWS, classes=_CLASSES, seed=1)
    blocks["b"][1::6] *= 30
    mask = _some_absent(_NEW_ROWS)
    pairs = zip(blocks.items(), mask.T, strict=True)
    sent = {party: block.where(held[:, None], in_masked_blocks) for (party, block), held in pairs}
    features, scores, context = _predict(stages, sent, mask, targets, "predict")
    return [join(masked(features, mask)), scores, context.mask & mask, context.suspects & mask]


def _predict(
    stages: Sequence[Hook], blocks: Blocks, mask: Tensor, targets: Tensor, phase: Phase
) -> tuple[Blocks, Tensor, HookContext]:
    context = make_context(blocks, phase, targets, mask=mask)
    if phase == "predict":
        context.targets, context.rows = None, context.rows[:0]
    features, scores = _features(stages, blocks, context), 4 * torch.eye(_CLASSES)[targets]
    for hook in stages:
        scores = _call(hook, "after_head", scores, context)
    return features, scores, context


def _features(stages: Sequence[Hook], blocks: Blocks, context: HookContext) -> Blocks:
    for hook in stages:
        blocks = _call(hook, "on_embeddings", blocks, context)
    if context.mask is not context.received_mask:
        blocks = masked(blocks, context.mask | ~context.received_mask)
    for hook in stages:
        if context.phase == "fit":
            _call(hook, "fit", blocks, context)
        blocks = _call(hook, "before_head", blocks, context)
    return blocks


def _call(hook: Hook, method: str, given: Blocks | Tensor, context: HookContext) -> Any:
    """Call one method, and check what it returns and what it leaves behind."""
    where = f"{type(hook).__name__}.{method}"
    inputs = [*_tensors(given).values(), context.mask, context.suspects]
    inputs += [] if context.targets is None else [context.targets]
    before = [tensor.clone() for tensor in inputs]
    result = getattr(hook, method)(copy.copy(given) if isinstance(given, dict) else given, context)
    unchanged = all(map(torch.equal, inputs, before))
    _require(unchanged, f"{where} changes an input in place. Return or assign new tensors.")
    for field in ("mask", "suspects"):
        value, shape = getattr(context, field), tuple(context.received_mask.shape)
        is_mask = isinstance(value, Tensor) and (value.shape, value.dtype) == (shape, torch.bool)
        _require(is_mask, f"{where} must leave context.{field} a bool tensor of shape {shape}.")
    if method == "fit":
        return None
    shapes = {name: tuple(tensor.shape) for name, tensor in _tensors(given).items()}
    found = {name: getattr(tensor, "shape", None) for name, tensor in _tensors(result).items()}
    _require(found == shapes, f"{where} must keep the shapes that it is given, {shapes}.")
    is_finite = all(tensor.isfinite().all() for tensor in _tensors(result).values())
    _require(is_finite, f"{where} returns NaN or infinity. Absent blocks hold zeros.")
    return {party: result[party] for party in given} if isinstance(given, dict) else result


def _tensors(value: Any) -> Mapping[str, Tensor]:
    return value if isinstance(value, Mapping) else {"scores": value}


def _saved(hook: Hook) -> dict[str, Tensor]:
    """Return the hook's state as a model's file gives it back."""
    try:
        state = {
            key: value.detach().contiguous().clone() for key, value in hook.state_dict().items()
        }
        return safetensors.torch.load(safetensors.torch.save(state))
    except Exception as error:
        raise AssertionError(
            f"{type(hook).__name__}.state_dict must return tensors by name, also before fit, so "
            f"that its state survives a save and load: {error}"
        ) from error


def _same(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(torch.allclose(a.double(), b.double(), rtol=1e-4, atol=1e-4) for a, b in pairs)


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise AssertionError(rule)
