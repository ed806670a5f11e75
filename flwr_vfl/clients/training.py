"""A party's side of one training: versions of its bottom, each made from the one before.

A step is a function of a stored version and a gradient. Repeating a request therefore makes the
same next version again, and going back to an earlier version needs no message of its own.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from flwr_vfl import storage
from flwr_vfl.clients.bottom import build_learner
from flwr_vfl.clients.model import PartyModel
from flwr_vfl.hooks.party import PartyContext
from flwr_vfl.models.learner import Learner
from flwr_vfl.protocol.messages import Embeddings, Finish, Start, Step
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.randomness import derive_key


class Training:
    """Answers ``Start``, ``Step`` and ``Finish`` for one model.

    Parameters
    ----------
    rows : Tensor
        Where in the party's file the training, validation and test rows lie, in that order.
    ids, inputs
        Those rows' ids and preprocessed values.
    resident : bool
        Whether this object answers the next request too. If so, the steps inside an epoch stay
        in memory.
    """

    def __init__(
        self, model: PartyModel, rows: Tensor, ids: Sequence[str], inputs: Tensor, resident: bool
    ) -> None:
        self.model, self._rows, self._resident = model, rows, resident
        self._ids, self._inputs = ids, inputs.to(model.example)
        record = model.record
        self._train = slice(record.train_rows)
        self._validation = slice(record.train_rows, record.train_rows + record.validation_rows)
        self._in_memory: int | None = None
        self._batch: Tensor | None = None
        self._sent: tuple[PartyContext, Tensor] | None = None
        self._unaltered: Tensor | None = None

    def start(self, request: Start) -> Embeddings:
        """Release the embeddings of the untrained bottom."""
        self._check_batch(request.batch)
        return self._publish(request.batch, validate=request.schedule == "epoch", store=True)

    def step(self, request: Step) -> Embeddings:
        """Learn from a gradient, and release the next version's embeddings."""
        self._check_batch(request.batch)
        if self._in_memory != request.version:
            self._load(request.version, with_optimizer=True)
            self._in_memory = request.version
        model = self.model
        rows = model.record.train_rows if self._batch is None else len(self._batch)
        gradient = request.gradient.to(model.example)
        total = float(gradient.sum(dtype=torch.float64))  # Quicker than a test of each entry.
        if gradient.shape != (rows, model.width) or not math.isfinite(total):
            raise RefusedError(
                Refusal.MALFORMED, "The gradient is not finite, or has a wrong shape."
            )
        self._in_memory = None  # Until the step is through, memory holds no whole version.
        if rows and self._batch is None:
            context = model.prepare("train", self._ids[self._train], self._inputs[self._train])
            gradient = self._receive(gradient, context)
            self._learner.follow(
                context.inputs, gradient, model.step, request.rate, self._unaltered
            )
        elif rows:
            context, outputs = self._sent or self._forward()
            self._learner.backward(context.inputs, outputs, self._receive(gradient, context))
        model.step += 1
        model.epoch += request.ends_epoch
        store = request.ends_epoch or not self._resident
        reply = self._publish(request.batch, validate=request.ends_epoch, store=store)
        if store:
            self._delete_versions(keep={request.version, model.step, *request.keep})
        return reply

    def finish(self, request: Finish) -> Embeddings:
        """Freeze the bottom, and release the embeddings of all rows."""
        model = self.model
        if model.record.final is None:
            # The version in memory has already run its next batch through BatchNorm.
            self._in_memory = None
            self._load(request.version, with_optimizer=False)
        elif model.record.final != request.version:
            raise RefusedError(Refusal.FINISHED)
        test = slice(self._validation.stop, None)
        blocks = [
            model.embed("train", self._ids[self._train], self._inputs[self._train]),
            model.embed("validation", self._ids[self._validation], self._inputs[self._validation]),
            model.embed("test", self._ids[test], self._inputs[test]),
        ]
        if model.record.final is None:
            record = replace(model.record, final=request.version)
            final = {"rows": self._rows, "epoch": torch.tensor(model.epoch)} | model.hook_state()
            record.save(model.folder, final | storage.nest("weights", model.bottom.state_dict()))
            # Only now, or a failed save would be taken for done when the request comes again.
            model.record = record
        self._delete_versions(keep=set())
        fitting = [block for block in blocks if block.shape[1:] == blocks[0].shape[1:]]
        return Embeddings(width=model.width, embeddings=torch.cat(fitting), weights=model.digest())

    @cached_property
    def _learner(self) -> Learner:
        model = self.model
        key = derive_key(model.store.secret, "learner")
        return build_learner(model.settings, model.bottom, model.example, key)

    def _publish(self, batch: Tensor | None, *, validate: bool, store: bool) -> Embeddings:
        model, validation = self.model, None
        self._batch, self._sent = batch, None
        # Taken before the next batch's pass. A new process repeats that pass from this state,
        # so the backward pass matches what was sent, and statistics update once.
        state = self._state() if store else {}
        if validate:
            part = self._validation
            validation = model.embed("validation", self._ids[part], self._inputs[part])
        if batch is None:
            embeddings = model.embed("train", self._ids[self._train], self._inputs[self._train])
            self._unaltered = None if model.hooks or model.settings.clip else embeddings
        elif len(batch):
            context, outputs = self._sent = self._forward()
            embeddings = model.release(outputs.detach(), context, batch=True)
        else:
            embeddings = model.example.new_zeros(0, model.width)
        if store:
            state |= model.hook_state() | ({} if batch is None else {"batch": batch})
            storage.save(self._path(model.step), "party version", {"epoch": model.epoch}, state)
        self._in_memory = model.step
        return Embeddings(width=model.width, embeddings=embeddings, validation=validation)

    def _state(self) -> dict[str, Tensor]:
        if self.model.step:
            return self._learner.state()
        # There are no moments yet, and a process's first optimiser costs seconds of imports.
        weights = self.model.bottom.state_dict()
        return storage.nest("weights", {key: value.clone() for key, value in weights.items()})

    def _forward(self) -> tuple[PartyContext, Tensor]:
        assert self._batch is not None
        ids = [self._ids[row] for row in self._batch.tolist()]
        inputs = self._inputs.index_select(0, self._batch.to(self._inputs.device))
        context = self.model.prepare("train", ids, inputs)
        return context, self._learner.forward(context.inputs, self.model.step)

    def _receive(self, gradient: Tensor, context: PartyContext) -> Tensor:
        for hook in self.model.hooks:
            gradient = hook.on_gradients(gradient, context)
        return gradient

    def _load(self, version: int, *, with_optimizer: bool) -> None:
        if not self._path(version).exists():
            raise RefusedError(Refusal.LOST_STATE, f"Version {version} is not in the store.")
        fields, state = storage.load(self._path(version), "party version")
        if with_optimizer:
            self._learner.load_state(state)
        else:
            self.model.bottom.load_state_dict(storage.unnest("weights", state))
        self.model.load_hook_state(state)
        self.model.step, self.model.epoch = version, fields["epoch"]
        self._batch, self._sent, self._unaltered = state.get("batch"), None, None

    def _check_batch(self, batch: Tensor | None) -> None:
        record = self.model.record
        if (batch is None) != (record.schedule == "epoch"):
            raise RefusedError(Refusal.MALFORMED, "The request is for the other schedule.")
        if batch is not None:
            check_positions(batch, record.train_rows)

    def _path(self, version: int) -> Path:
        return self.model.folder / f"version-{version}.safetensors"

    def _delete_versions(self, keep: set[int]) -> None:
        # The pattern also finds the drafts that a kill during a save leaves behind.
        for path in set(self.model.folder.glob("*version-*")) - set(map(self._path, keep)):
            path.unlink(missing_ok=True)


def check_positions(positions: Tensor, count: int) -> None:
    """Refuse `positions` unless they are distinct numbers below `count`."""
    values = positions.numpy()
    if len(values) > count or (
        len(values)
        and (values.min() < 0 or values.max() >= count or len(set(values.tolist())) < len(values))
    ):
        raise RefusedError(Refusal.MALFORMED, "The request names rows twice, or unknown rows.")
