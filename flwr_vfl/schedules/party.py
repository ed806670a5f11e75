"""The base of a party's half of a schedule.

A step is a function of a stored version and a gradient. Repeating a request therefore makes the
same next version again, and going back to an earlier version needs no message of its own.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from flwr_vfl.hooks.party import Phase
from flwr_vfl.learners.model import LocalModel
from flwr_vfl.models.task import Loss
from flwr_vfl.protocol.messages import Embeddings, Start, Step
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.schedules.versions import Versions
from flwr_vfl.store import storage


@dataclass(frozen=True)
class LocalRows:
    """One side's ids and preprocessed inputs: the training, validation and test rows in turn.

    Under the one-shot schedule, `loss` is what the training rows' gradients are of.
    """

    ids: Sequence[str]
    inputs: Tensor
    train_rows: int
    validation_rows: int
    loss: Loss | None = None

    def part(self, phase: Phase) -> tuple[Sequence[str], Tensor]:
        """Return the ids and inputs of one part of the split."""
        first, second = self.train_rows, self.train_rows + self.validation_rows
        rows = {"train": slice(first), "validation": slice(first, second)}.get(phase)
        rows = rows or slice(second, None)
        return self.ids[rows], self.inputs[rows]


S = TypeVar("S", bound=Step)


class PartySchedule(ABC, Generic[S]):
    """Answers ``Start`` and ``Step`` for one model, and embeds all rows at the end.

    Parameters
    ----------
    resident : bool
        Whether this object answers the next request too. If so, the steps inside a round stay
        in memory.
    """

    def __init__(
        self, model: LocalModel, rows: LocalRows, versions: Versions, resident: bool
    ) -> None:
        self.model, self.rows, self.versions, self._resident = model, rows, versions, resident
        self._in_memory: int | None = None

    def start(self, request: Start) -> Embeddings:
        """Store version 0, and release its embeddings."""
        return self._publish(request, validate=True, store=True)

    def step(self, request: S) -> Embeddings:
        """Make the next version, and release its embeddings."""
        model = self.model
        if self._in_memory != request.version:
            model.learner.load_state(self._load(request.version))
        self._in_memory = None  # Until the step is through, memory holds no whole version.
        self._learn(request)
        model.step += 1
        model.epoch += request.completes_round
        store = request.completes_round or not self._resident
        reply = self._publish(request, validate=request.completes_round, store=store)
        if store:
            self.versions.keep_only({request.version, model.step, *request.keep})
        return reply

    def restore(self, version: int) -> None:
        """Load the weights of `version`, to freeze them."""
        # The version in memory has already run its next batch through BatchNorm.
        self._in_memory = None
        self.model.learner.module.load_state_dict(storage.unnest("weights", self._load(version)))

    def embed_all(self) -> Tensor:
        """Release the embeddings of the training, validation and test rows."""
        phases: tuple[Phase, ...] = ("train", "validation", "test")
        blocks = [self.model.embed(phase, *self.rows.part(phase)) for phase in phases]
        return torch.cat([block for block in blocks if block.shape[1:] == blocks[0].shape[1:]])

    @abstractmethod
    def _learn(self, request: S) -> None:
        """Change the learner as `request` says."""

    @abstractmethod
    def _embed_next(self, request: Start | S) -> Tensor:
        """Release the embeddings that the next gradient will be about."""

    def _own_state(self) -> dict[str, Tensor]:
        """Return what this schedule keeps with each version."""
        return {}

    def _load_own_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `_own_state` returned, and discard anything else kept between requests."""

    def _checked(self, gradient: Tensor, rows: int) -> Tensor:
        """Return a gradient for this many rows on the model's device, or refuse it."""
        gradient = gradient.to(self.model.example)
        total = float(gradient.sum(dtype=torch.float64))  # Quicker than a test of each entry.
        if gradient.shape != (rows, self.model.width) or not math.isfinite(total):
            raise RefusedError(
                Refusal.MALFORMED, "The gradient is not finite, or has a wrong shape."
            )
        return gradient

    def _publish(self, request: Start | S, *, validate: bool, store: bool) -> Embeddings:
        model = self.model
        # Taken before the next batch's pass. A new process repeats that pass from this state,
        # so the backward pass matches what was sent, and statistics update once.
        state = model.learner.state() if store else {}
        # The training rows go first, because a version's levels are placed on them.
        first = self._embed_next(request) if model.level_count else None
        validation = model.embed("validation", *self.rows.part("validation")) if validate else None
        embeddings = self._embed_next(request) if first is None else first
        if store:
            self.versions.save(
                model.step, model.epoch, state | model.hook_state() | self._own_state()
            )
        self._in_memory = model.step
        return Embeddings(width=model.width, embeddings=embeddings, validation=validation)

    def _load(self, version: int) -> dict[str, Tensor]:
        epoch, state = self.versions.load(version)
        self.model.load_hook_state(state)
        self.model.step, self.model.epoch = version, epoch
        self._load_own_state(state)
        return state
