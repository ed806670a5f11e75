"""Run a list of hooks in order."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from flwr_vfl.errors import InputError
from flwr_vfl.hooks.server import Blocks, Hook, HookContext, masked
from flwr_vfl.models.task import Task
from flwr_vfl.store import storage


class Pipeline:
    """The hooks of one model."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self.hooks = list(hooks)
        for index, hook in enumerate(self.hooks):
            for stage in hook.requires():
                if not any(isinstance(earlier, type(stage)) for earlier in self.hooks[:index]):
                    raise missing_stage(hook, stage)

    @property
    def names(self) -> list[str]:
        """Each hook's class name."""
        return [type(hook).__name__ for hook in self.hooks]

    @property
    def is_blockwise(self) -> bool:
        """Whether no party's embedding can affect what the hooks make of another's."""
        methods = ("on_embeddings", "before_head", "after_head")
        return all(
            hook.is_blockwise or all(getattr(type(hook), m) is getattr(Hook, m) for m in methods)
            for hook in self.hooks
        )

    def tolerated_liars(self, task: Task) -> int | None:
        """Return how many liars the certificates allow for, or None if no hook gives any."""
        counts = [n for hook in self.hooks if (n := hook.tolerated_liars(task)) is not None]
        return counts[-1] if counts else None

    @property
    def changes_features(self) -> bool:
        """Whether the final head sees other features than the head that trained the parties."""
        return any(type(hook).before_head is not Hook.before_head for hook in self.hooks)

    @property
    def changes_gradients(self) -> bool:
        """Whether any hook has its own `Hook.on_gradients`."""
        return any(type(hook).on_gradients is not Hook.on_gradients for hook in self.hooks)

    def teams(self, parties: Sequence[str]) -> list[list[str]]:
        """Return the teams of the last hook that returns any, or one team of all."""
        answers = [teams for hook in self.hooks if (teams := hook.teams(parties)) is not None]
        teams = answers[-1] if answers else [list(parties)]
        if sorted(name for team in teams for name in team) != sorted(parties) or not all(teams):
            raise InputError(f"A hook's teams must name each of {list(parties)} exactly once.")
        return [[name for name in parties if name in team] for team in teams]

    def on_embeddings(self, embeddings: Blocks, context: HookContext) -> Blocks:
        """Run `Hook.on_embeddings`, and zero the blocks that it masked."""
        context.received = embeddings
        for hook in self.hooks:
            embeddings = _changed(hook.on_embeddings, embeddings, context)
        unchanged = context.mask is context.received_mask
        return embeddings if unchanged else masked(embeddings, context.mask)

    def on_gradients(self, gradients: Blocks, context: HookContext) -> Blocks:
        """Run `Hook.on_gradients`. A masked block's gradient is zero."""
        gradients = masked(gradients, context.mask)
        for hook in self.hooks:
            gradients = _changed(hook.on_gradients, gradients, context)
        return gradients

    def before_head(self, embeddings: Blocks, context: HookContext) -> Blocks:
        """Run `Hook.before_head`. In the fit phase, each hook is fitted just before its turn."""
        for hook in self.hooks:
            if context.phase == "fit":
                hook.fit(embeddings, context)
            embeddings = _changed(hook.before_head, embeddings, context)
        return embeddings

    def after_head(self, scores: Tensor, context: HookContext) -> Tensor:
        """Run `Hook.after_head`."""
        for hook in self.hooks:
            scores = hook.after_head(scores, context)
        return scores

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state of every hook."""
        state: dict[str, Tensor] = {}
        for index, hook in enumerate(self.hooks):
            state |= storage.nest(f"hooks/{index}", hook.state_dict())
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""
        for index, hook in enumerate(self.hooks):
            if own := storage.unnest(f"hooks/{index}", state):
                hook.load_state_dict(own)


def missing_stage(hook: Hook, stage: Hook) -> InputError:
    """Return the error for a `hook` that has no `stage` before it."""
    return InputError(
        f"{type(hook).__name__} needs {type(stage).__name__} before it. Put {stage!r} earlier in "
        "the list of hooks."
    )


def _changed(
    method: Callable[[Blocks, HookContext], Blocks], blocks: Blocks, context: HookContext
) -> Blocks:
    """Return what a hook makes of `blocks`, in their order, which is the head's."""
    result = method(dict(blocks), context)
    shapes = {party: tuple(block.shape) for party, block in blocks.items()}
    found = result.items() if isinstance(result, Mapping) else ()
    if {party: getattr(block, "shape", None) for party, block in found} != shapes:
        raise InputError(
            f"{method.__qualname__} must return a dict of tensors with the shapes it was given, "
            f"{shapes}. To leave a block out, assign a new context.mask in on_embeddings."
        )
    return {party: result[party] for party in blocks}
