"""The two schedules: one exchange per epoch, or one per batch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from flwr_vfl.hooks.server import join
from flwr_vfl.models.heads import draw_seed, step_head
from flwr_vfl.models.passes import (
    batch_size_for,
    draw_batches,
    forward_training,
    set_learning_rate,
)
from flwr_vfl.protocol.messages import Embeddings, Schedule
from flwr_vfl.randomness import derive_generator, derive_seed, seeded
from flwr_vfl.strategies.teams import Classroom, Team

_MIN_HEAD_STEPS = 50
_GRADIENT_ROWS = 16_384


class EpochTeam(Team):
    """The head takes an epoch on all embeddings, then each party follows a gradient per row."""

    def first_batch(self, party: str) -> None:
        """Return nothing: every request is about all training rows."""

    def step_fields(self, party: str) -> dict[str, Any]:
        """Return the fields of a party's next ``Step`` request."""
        return super().step_fields(party) | {"rate": self._rate}

    def receive(self, replies: Mapping[str, Embeddings]) -> None:
        """Learn from the replies to ``Start`` or ``Step``, and prepare the next gradients."""
        progress = self.progress
        if self._gradients:
            progress.version = progress.epoch = progress.version + 1
        sent = {party: reply.embeddings for party, reply in replies.items()}
        blocks, context, targets = self._arrive(sent, self.train, "train")
        features, rows = join(blocks), len(targets)
        generator = derive_generator(self.key, "head", progress.version)
        batches = draw_batches(rows, batch_size_for(rows), generator, at_least=_MIN_HEAD_STEPS)
        set_learning_rate(self.optimizer, max(self._rate, 0.2))
        with seeded(draw_seed(generator), features.device):
            step_head(self.head, self.optimizer, self.task, (features, targets), batches)
        self._review(replies)
        if not progress.done:
            parts = zip(features.split(_GRADIENT_ROWS), targets.split(_GRADIENT_ROWS), strict=True)
            self._send(torch.cat([self._gradient(*part) for part in parts]), blocks, context)

    @property
    def _rate(self) -> float:
        return 1 - self.progress.epoch / (self.room.rounds + 1)

    def _gradient(self, features: Tensor, targets: Tensor) -> Tensor:
        features = features.detach().requires_grad_()
        loss = self.task.losses(self.head.eval()(features), targets).sum()
        return torch.autograd.grad(loss, features)[0]


class BatchTeam(Team):
    """Classic split learning. One batch's gradient and the request for the next share a message.

    Version ``v`` embeds batch ``v``, counting batches across epochs.
    """

    def __init__(self, parties: Sequence[str], room: Classroom) -> None:
        super().__init__(parties, room)
        self._per_epoch = math.ceil(len(self.train) / room.settings.batch_size)
        self._order: tuple[int, list[Tensor]] = (-1, [])
        held = room.rows.holders(parties, self.train)
        positions = torch.where(held, held.cumsum(0) - 1, -1).int()
        self._positions = dict(zip(parties, positions.T.contiguous(), strict=True))

    def first_batch(self, party: str) -> Tensor:
        """Return the `batch` of a party's ``Start`` request."""
        return self._share(party, 0)

    def step_fields(self, party: str) -> dict[str, Any]:
        """Return the fields of a party's next ``Step`` request."""
        following = self.progress.version + 1
        return super().step_fields(party) | {
            "batch": self._share(party, following),
            "ends_epoch": following % self._per_epoch == 0,
        }

    def receive(self, replies: Mapping[str, Embeddings]) -> None:
        """Learn from the replies to ``Start`` or ``Step``, and prepare the next gradients."""
        progress = self.progress
        if self._gradients:
            progress.version += 1
            if progress.version % self._per_epoch == 0:
                progress.epoch += 1
                self._review(replies)
        if progress.done:
            return
        sent = {party: reply.embeddings for party, reply in replies.items()}
        rows = self.train[self.batch(progress.version)]
        blocks, context, targets = self._arrive(sent, rows, "train")
        features = join(blocks).detach().requires_grad_()
        self.optimizer.zero_grad()
        with seeded(derive_seed(self.key, "head", progress.version), features.device):
            self.task.losses(forward_training(self.head, features), targets).mean().backward()
        self.optimizer.step()
        assert features.grad is not None
        self._send(features.grad, blocks, context)

    def batch(self, version: int) -> Tensor:
        """Return the positions among the team's training rows that `version` embeds."""
        epoch, index = divmod(version, self._per_epoch)
        if self._order[0] != epoch:
            generator = derive_generator(self.key, "batches", epoch)
            size = self.room.settings.batch_size
            self._order = epoch, draw_batches(len(self.train), size, generator)
        return self._order[1][index]

    def _share(self, party: str, version: int) -> Tensor:
        positions: Tensor = self._positions[party][self.batch(version)]
        return positions[positions >= 0]


SCHEDULES: dict[Schedule, type[EpochTeam | BatchTeam]] = {"epoch": EpochTeam, "batch": BatchTeam}
