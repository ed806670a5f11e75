"""The list of hooks that the settings name, and the checks of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from flwr_vfl import defenses
from flwr_vfl.defenses import AutoencoderRecovery, Consensus, Purification, Quarantine
from flwr_vfl.defenses.format_1 import Format1Purification
from flwr_vfl.errors import InputError
from flwr_vfl.hooks.server import Hook
from flwr_vfl.log import logger
from flwr_vfl.model_settings import StrategySettings
from flwr_vfl.plugins import Reference
from flwr_vfl.store import storage

_BUILT_IN = {
    "laplace": defenses.LaplaceNoise,
    "sparsify": defenses.Sparsification,
    "quarantine": Quarantine,
}
_PAPER_STEPS = 2


def build_hooks(
    settings: StrategySettings, stored_format: int = storage.FORMAT_VERSION
) -> list[Hook]:
    """Return the user's hooks, then the defence's, so that nothing changes a certified class."""
    own = [hook.build(Hook, built_in=_BUILT_IN) for hook in settings.hooks]
    defense = _defense(settings)
    for stage in (AutoencoderRecovery, Purification, Consensus):
        if all(any(isinstance(hook, stage) for hook in hooks) for hooks in (own, defense)):
            raise InputError(
                f"The defence '{settings.defense}' already has {stage.__name__}, so it would run "
                "twice. To compose the stages yourself, set defense='none'."
            )
    if stored_format == 1:
        defense = [Format1Purification.replacing(hook) for hook in defense]
    return own + defense


def ignored_settings(settings: StrategySettings) -> list[str]:
    """Log and return a warning for each setting that this defence does not use."""
    defaults = StrategySettings.model_fields
    keys = [key for key in ("liars", "overrule") if getattr(settings, key) != defaults[key].default]
    has_points = settings.head_kind.has_points
    used = {"liars"} if has_points else {*keys} if settings.defense == "rvfr" else set()
    model = "an additive head" if has_points else f"the defence '{settings.defense}'"
    notes = [
        f"Warning: '{key}' has no effect with {model}. It is a setting of RVFR's stages, and a "
        "stage in 'hooks' takes it as an argument."
        for key in keys
        if key not in used
    ]
    for note in notes:
        logger.warning("%s", note)
    return notes


def hooks_to_load(
    stored: Sequence[Mapping[str, Any]], given: Sequence[Reference]
) -> tuple[Reference, ...]:
    """Return a stored model's hooks, with those `given` again in their places.

    The library's own hooks are rebuilt from the model, so `given` may leave them all out.
    """
    trained = [Reference(**hook) for hook in stored]
    own = [hook for hook in trained if not hook.is_library_hook]
    if len(given) == len(own) and not any(hook.is_library_hook for hook in given):
        remaining = iter(given)
        given = [hook if hook.is_library_hook else next(remaining) for hook in trained]
    if len(given) != len(trained):
        raise InputError(
            f"This model was trained with {len(trained)} hook(s). Pass the same hooks, in the same "
            "order."
        )
    for then, now in zip(trained, given, strict=True):
        if then.settings == now.settings or not (then.settings and now.settings):
            continue
        what = (
            f"This model's hook {then.name} was trained with {then.settings}, not {now.settings}."
        )
        if then.is_library_hook and then.name == now.name:
            raise InputError(f"{what} Leave it out, or pass it as it was.")
        logger.warning("%s", what)
    return tuple(given)


def check_same_hooks(trained: Sequence[str | None], hooks: Sequence[Hook]) -> None:
    """Refuse `hooks` unless they have the class names of those that a model was `trained` with."""
    for place, (name, hook) in enumerate(zip(trained, hooks, strict=False), 1):
        if name not in (None, *(kind.__name__ for kind in type(hook).__mro__)):
            raise InputError(
                f"Hook {place} of this model was a {name}, and is now a {type(hook).__name__}. "
                "Pass the same hooks, in the same order."
            )


def _defense(settings: StrategySettings) -> list[Hook]:
    match settings.defense:
        case "rvfr" if settings.head_kind.has_points:
            # The other stages let one party's embedding change another's points.
            return [Quarantine(), defenses.RangeCheck()]
        case "rvfr":
            consensus = Consensus(settings.liars, settings.overrule)
            return [Quarantine(), AutoencoderRecovery(), Purification(settings.liars), consensus]
        case "rvfr-paper":
            descent = Purification(method="descent", steps=_PAPER_STEPS)
            return [Quarantine(), AutoencoderRecovery("paper"), descent]
        case "rvfr-converged":
            return [Quarantine(), AutoencoderRecovery("robust"), Purification(method="descent")]
        case "laplace":
            return [defenses.LaplaceNoise()]
        case "sparsify":
            return [defenses.Sparsification()]
        case "vflip":
            return [defenses.Vflip()]
    return []
