"""The party's half of each schedule. `flwr_vfl.strategies.schedules` has the label holder's.

A step is a function of a stored version and a gradient. Repeating a request therefore makes the
same next version again, and going back to an earlier version needs no message of its own.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from flwr_vfl import storage
from flwr_vfl.errors import InputError
from flwr_vfl.hooks.party import PartyContext, Phase
from flwr_vfl.learning.bottom import BottomLearner
from flwr_vfl.learning.cross_fitting import CrossFitted
from flwr_vfl.learning.model import LocalModel
from flwr_vfl.learning.versions import Versions
from flwr_vfl.protocol.messages import Embeddings, Loss, Schedule, Start, Step
from flwr_vfl.protocol.refusals import Refusal, RefusedError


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


class PartySchedule(ABC):
    """Answers ``Start`` and ``Step`` for one model, and embeds all rows at the end.

    Parameters
    ----------
    resident : bool
        Whether this object answers the next request too. If so, the steps inside an epoch stay
        in memory.
    """

    has_batches: ClassVar[bool] = False

    def __init__(
        self, model: LocalModel, rows: LocalRows, versions: Versions, resident: bool
    ) -> None:
        self.model, self.rows, self.versions, self._resident = model, rows, versions, resident
        self._in_memory: int | None = None
        self._batch: Tensor | None = None

    def start(self, request: Start) -> Embeddings:
        """Release the embeddings of the untrained model."""
        self._check_batch(request.batch)
        return self._publish(request.batch, validate=not self.has_batches, store=True)

    def step(self, request: Step) -> Embeddings:
        """Learn from a gradient, and release the next version's embeddings."""
        self._check_batch(request.batch)
        model = self.model
        if self._in_memory != request.version:
            model.learner.load_state(self._load(request.version))
            self._in_memory = request.version
        gradient = request.gradient.to(model.example)
        total = float(gradient.sum(dtype=torch.float64))  # Quicker than a test of each entry.
        if not self._fits(gradient) or not math.isfinite(total):
            raise RefusedError(
                Refusal.MALFORMED, "The gradient is not finite, or has a wrong shape."
            )
        self._in_memory = None  # Until the step is through, memory holds no whole version.
        if len(gradient):
            self._learn(gradient, request)
        model.step += 1
        model.epoch += request.ends_epoch
        store = request.ends_epoch or not self._resident
        reply = self._publish(request.batch, validate=request.ends_epoch, store=store)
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
    def _learn(self, gradient: Tensor, request: Step) -> None:
        """Take the gradient of the embeddings that `_embed_next` last gave."""

    @abstractmethod
    def _embed_next(self) -> Tensor:
        """Release the embeddings that the next gradient will be about."""

    @abstractmethod
    def _forget_pass(self) -> None:
        """Discard what `_embed_next` kept for `_learn`."""

    def _fits(self, gradient: Tensor) -> bool:
        rows = self.rows.train_rows if self._batch is None else len(self._batch)
        return gradient.shape == (rows, self.model.width)

    def _publish(self, batch: Tensor | None, *, validate: bool, store: bool) -> Embeddings:
        model, self._batch = self.model, batch
        # Taken before the next batch's pass. A new process repeats that pass from this state,
        # so the backward pass matches what was sent, and statistics update once.
        state = model.learner.state() if store else {}
        first = self._embed_next() if model.has_levels else None
        validation = model.embed("validation", *self.rows.part("validation")) if validate else None
        embeddings = self._embed_next() if first is None else first
        if store:
            state |= model.hook_state() | ({} if batch is None else {"batch": batch})
            self.versions.save(model.step, model.epoch, state)
        self._in_memory = model.step
        return Embeddings(width=model.width, embeddings=embeddings, validation=validation)

    def _load(self, version: int) -> dict[str, Tensor]:
        epoch, state = self.versions.load(version)
        self.model.load_hook_state(state)
        self.model.step, self.model.epoch, self._batch = version, epoch, state.get("batch")
        self._forget_pass()
        return state

    def _check_batch(self, batch: Tensor | None) -> None:
        if (batch is not None) != self.has_batches:
            raise RefusedError(Refusal.MALFORMED, "The request is for another schedule.")
        if batch is not None:
            check_positions(batch, self.rows.train_rows)


class EpochSchedule(PartySchedule):
    """Each gradient is about all training rows, and the learner takes many steps on it."""

    _sent: Tensor | None = None

    def _learn(self, gradient: Tensor, request: Step) -> None:
        model = self.model
        context = model.prepare("train", *self.rows.part("train"))
        gradient = model.receive(gradient, context)
        model.learner.follow(context.inputs, gradient, model.step, request.rate, self._sent)

    def _embed_next(self) -> Tensor:
        embeddings = self.model.embed("train", *self.rows.part("train"))
        self._sent = None if self.model.alters_embeddings else embeddings
        return embeddings

    def _forget_pass(self) -> None:
        self._sent = None


class BatchSchedule(PartySchedule):
    """Each gradient is about one batch, and is backpropagated through the bottom once."""

    has_batches = True
    _sent: tuple[PartyContext, Tensor] | None = None

    def start(self, request: Start) -> Embeddings:
        """Release the embeddings of the first batch."""
        if self.model.has_levels:
            raise InputError(
                "'levels' are chosen on all training rows, which the batch schedule never embeds "
                "together. Use another schedule."
            )
        return super().start(request)

    def _learn(self, gradient: Tensor, request: Step) -> None:
        context, outputs = self._sent or self._forward()
        self._learner.backward(context.inputs, outputs, self.model.receive(gradient, context))

    def _embed_next(self) -> Tensor:
        self._sent = None
        if self._batch is None or not len(self._batch):
            return self.model.example.new_zeros(0, self.model.width)
        context, outputs = self._sent = self._forward()
        return self.model.release(outputs.detach(), context, batch=True)

    def _forget_pass(self) -> None:
        self._sent = None

    @property
    def _learner(self) -> BottomLearner:
        if not isinstance(self.model.learner, BottomLearner):
            raise InputError("The batch schedule needs a torch bottom. Use another schedule.")
        return self.model.learner

    def _forward(self) -> tuple[PartyContext, Tensor]:
        assert self._batch is not None
        ids = [self.rows.ids[row] for row in self._batch.tolist()]
        inputs = self.rows.inputs.index_select(0, self._batch.to(self.rows.inputs.device))
        context = self.model.prepare("train", ids, inputs)
        return context, self._learner.forward(context.inputs, self.model.step)


class OneShotSchedule(PartySchedule):
    """Each gradient is of a known loss in the scores, which the learner then minimises itself."""

    def start(self, request: Start) -> Embeddings:
        """Release nothing, since the first gradient needs no embeddings."""
        model = self.model
        self._check_batch(request.batch)
        self.versions.save(0, 0, model.learner.state() | model.hook_state())
        return Embeddings(width=model.width, embeddings=model.example.new_zeros(0, model.width))

    def _learn(self, gradient: Tensor, request: Step) -> None:
        model, weights = self.model, request.sample_weights
        if weights is not None and not (
            len(weights) == len(gradient) and (weights.isfinite() & (weights >= 0)).all()
        ):
            raise RefusedError(Refusal.MALFORMED, "The sample weights do not fit the rows.")
        assert isinstance(model.learner, CrossFitted)
        assert self.rows.loss is not None
        context = model.prepare("train", *self.rows.part("train"))
        model.learner.solve(
            context.inputs, model.receive(gradient, context), self.rows.loss, weights
        )

    def _embed_next(self) -> Tensor:
        return self.model.embed("train", *self.rows.part("train"))

    def _forget_pass(self) -> None:
        """Keep nothing between a release and its gradient."""


SCHEDULES: dict[Schedule, type[EpochSchedule | BatchSchedule | OneShotSchedule]] = {
    "one-shot": OneShotSchedule,
    "epoch": EpochSchedule,
    "batch": BatchSchedule,
}


def check_positions(positions: Tensor, count: int) -> None:
    """Refuse `positions` unless they are distinct numbers below `count`."""
    values = positions.numpy()
    if len(values) > count or (
        len(values)
        and (values.min() < 0 or values.max() >= count or len(set(values.tolist())) < len(values))
    ):
        raise RefusedError(Refusal.MALFORMED, "The request names rows twice, or unknown rows.")
