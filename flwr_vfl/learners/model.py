"""A learner with a party's hooks around it."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from flwr_vfl.hooks.party import PartyContext, PartyHook, Phase
from flwr_vfl.learners.learner import Learner
from flwr_vfl.models.passes import output_width
from flwr_vfl.plugins import Reference
from flwr_vfl.store import storage


class LocalModel:
    """The model on one side's own columns. A party adds its release limits in a subclass.

    Parameters
    ----------
    example : Tensor
        Two rows with the shape, dtype and device of the inputs.
    key : bytes
        The secret that hooks get.

    Attributes
    ----------
    step, epoch : int
        How many gradients it has taken, and how many epochs it has completed.
    level_count : int or None
        The most values that a row leaves as. None for real numbers.
    """

    level_count: int | None = None

    def __init__(
        self,
        name: str,
        learner: Learner,
        example: Tensor,
        hooks: Sequence[Reference] = (),
        key: bytes = b"",
    ) -> None:
        self.name, self.learner, self.example = name, learner, example
        self.width = output_width(learner.module, example, "bottom")
        self._references, self._key = hooks, key
        self.hooks = self._build_hooks()
        self.step = self.epoch = 0

    @property
    def alters_embeddings(self) -> bool:
        """Whether what it releases may differ from what its learner computes."""
        return bool(self.hooks)

    def prepare(self, phase: Phase, ids: Sequence[str], inputs: Tensor) -> PartyContext:
        """Return the context for these rows, with `on_inputs` applied."""
        context = PartyContext(
            phase,
            ids,
            inputs.to(self.example),
            party=self.name,
            bottom=self.learner.module,
            step=self.step,
            epoch=self.epoch,
            key=self._key,
        )
        for hook in self.hooks:
            context.inputs = hook.on_inputs(context.inputs, context)
        return context

    def embed(self, phase: Phase, ids: Sequence[str], inputs: Tensor) -> Tensor:
        """Release the embeddings of these rows, from an evaluation pass."""
        if not len(ids):
            return self.example.new_zeros(0, self.width)
        context = self.prepare(phase, ids, inputs)
        embeddings = self.learner.embed(context.inputs, is_training=phase == "train")
        return self.release(embeddings, context)

    def release(self, embeddings: Tensor, context: PartyContext, *, batch: bool = False) -> Tensor:
        """Return what may leave. `batch` says that the pass was in training mode."""
        for hook in self.hooks:
            embeddings = hook.on_release(embeddings, context)
        return embeddings

    def receive(self, gradient: Tensor, context: PartyContext) -> Tensor:
        """Return the gradient to learn from."""
        for hook in self.hooks:
            gradient = hook.on_gradients(gradient, context)
        return gradient

    def count_sums(self, digest: str, count: int) -> None:
        """Note that a set of `count` masked sums is about to leave, or refuse it."""

    def hook_state(self) -> dict[str, Tensor]:
        """Return the state of every hook."""
        state: dict[str, Tensor] = {}
        for name, hook in self._named_hooks():
            state |= storage.nest(name, hook.state_dict())
        return state

    def load_hook_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `hook_state` returned. A hook with nothing in it starts fresh."""
        self.hooks = self._build_hooks()
        for name, hook in self._named_hooks():
            if own := storage.unnest(name, state):
                hook.load_state_dict(own)

    def _build_hooks(self) -> list[PartyHook]:
        return [hook.build(PartyHook) for hook in self._references]

    def _named_hooks(self) -> list[tuple[str, PartyHook]]:
        """Name each hook by its class, so that adding another kind takes no state from it."""
        kinds = [type(hook).__name__ for hook in self.hooks]
        names = (f"hooks/{kinds[:i].count(kind)}-{kind}" for i, kind in enumerate(kinds))
        return list(zip(names, self.hooks, strict=True))
