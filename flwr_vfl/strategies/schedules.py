"""The label holder's half of each schedule. `flwr_vfl.learning.schedules` has the party's."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from flwr_vfl.data.labels.splitting import TRAIN
from flwr_vfl.models.heads import Examples, draw_seed, head_inputs, step_head
from flwr_vfl.models.passes import (
    batch_size_for,
    draw_batches,
    forward_training,
    set_learning_rate,
)
from flwr_vfl.protocol.messages import Embeddings, Schedule
from flwr_vfl.randomness import derive_generator, derive_seed, seeded
from flwr_vfl.strategies.one_shot import OneShotTeam
from flwr_vfl.strategies.overlap import Overlap
from flwr_vfl.strategies.plan import TrainingPlan
from flwr_vfl.strategies.teams import Team, team_key

_MIN_HEAD_STEPS = 50
_GRADIENT_ROWS = 16_384


class EpochTeam(Team):
    """The head takes an epoch on all embeddings, then each party follows a gradient per row."""

    def step_fields(self, party: str) -> dict[str, Any]:
        """Return the fields of a party's next ``Step`` request."""
        return super().step_fields(party) | {"rate": self._rate}

    def receive(self, replies: Mapping[str, Embeddings]) -> None:
        """Learn from the replies to ``Start`` or ``Step``, and prepare the next gradients."""
        progress = self.progress
        if self._gradients:
            progress.version = progress.epoch = progress.version + 1
        sent = {party: reply.embeddings for party, reply in replies.items()}
        blocks, context, examples = self._examples(sent, self.train, "train")
        rows = len(self.train)
        generator = derive_generator(self.key, "head", progress.version)
        batches = draw_batches(rows, batch_size_for(rows), generator, at_least=_MIN_HEAD_STEPS)
        set_learning_rate(self.optimizer, max(self._rate, 0.2))
        with seeded(draw_seed(generator), context.device):
            step_head(self.head, self.optimizer, self.task, examples, batches)
        self._validate(replies, self.head)
        if not progress.done:
            parts = map(examples.take, torch.arange(rows).split(_GRADIENT_ROWS))
            self._send(torch.cat([self._gradient(part) for part in parts]), blocks, context)

    @property
    def _rate(self) -> float:
        return 1 - self.progress.epoch / (self.plan.rounds + 1)

    def _gradient(self, rows: Examples) -> Tensor:
        features = rows.features.detach().requires_grad_()
        scores = self.head.eval()(*head_inputs(self.head, features, rows.mask))
        loss = self.task.losses(scores, rows.targets, rows.weights).sum()
        return torch.autograd.grad(loss, features)[0]


class BatchTeam(Team):
    """Classic split learning. One batch's gradient and the request for the next share a message.

    Version ``v`` embeds batch ``v``, counting batches across epochs.
    """

    @classmethod
    def start_fields(
        cls, parties: list[str], plan: TrainingPlan, overlap: Overlap
    ) -> dict[str, dict[str, Any]]:
        """Return the first `batch` of each party."""
        order = BatchOrder(parties, plan, overlap)
        return {party: {"batch": order.of_party(party, 0)} for party in parties}

    @cached_property
    def order(self) -> "BatchOrder":
        """The team's batches."""
        return BatchOrder(self.parties, self.plan, self.overlap)

    def step_fields(self, party: str) -> dict[str, Any]:
        """Return the fields of a party's next ``Step`` request."""
        following = self.progress.version + 1
        return super().step_fields(party) | {
            "batch": self.order.of_party(party, following),
            "ends_epoch": following % self.order.per_epoch == 0,
        }

    def receive(self, replies: Mapping[str, Embeddings]) -> None:
        """Learn from the replies to ``Start`` or ``Step``, and prepare the next gradients."""
        progress = self.progress
        if self._gradients:
            progress.version += 1
            if progress.version % self.order.per_epoch == 0:
                progress.epoch += 1
                self._validate(replies, self.head)
        if progress.done:
            return
        sent = {party: reply.embeddings for party, reply in replies.items()}
        rows = self.train[self.order.batch(progress.version)]
        blocks, context, examples = self._examples(sent, rows, "train")
        features = examples.features.detach().requires_grad_()
        self.optimizer.zero_grad()
        with seeded(derive_seed(self.key, "head", progress.version), features.device):
            scores = forward_training(self.head, *head_inputs(self.head, features, examples.mask))
            self.task.losses(scores, examples.targets, examples.weights).mean().backward()
        self.optimizer.step()
        assert features.grad is not None
        self._send(features.grad, blocks, context)


class BatchOrder:
    """A team's training rows, shuffled anew for each epoch and cut into batches."""

    def __init__(self, parties: Sequence[str], plan: TrainingPlan, overlap: Overlap) -> None:
        held = overlap.holders(parties, overlap.of(parties, TRAIN))
        self._key, self._rows, self._size = (
            team_key(plan, parties),
            len(held),
            plan.settings.batch_size,
        )
        self.per_epoch = math.ceil(self._rows / self._size)
        positions = torch.where(held, held.cumsum(0) - 1, -1).int()
        self._positions = dict(zip(parties, positions.T.contiguous(), strict=True))
        self._drawn: tuple[int, list[Tensor]] = (-1, [])

    def batch(self, version: int) -> Tensor:
        """Return the positions among the team's training rows that `version` embeds."""
        epoch, index = divmod(version, self.per_epoch)
        if self._drawn[0] != epoch:
            generator = derive_generator(self._key, "batches", epoch)
            self._drawn = epoch, draw_batches(self._rows, self._size, generator)
        return self._drawn[1][index]

    def of_party(self, party: str, version: int) -> Tensor:
        """Return that batch as positions among one party's own training rows."""
        positions: Tensor = self._positions[party][self.batch(version)]
        return positions[positions >= 0]


SCHEDULES: dict[Schedule, type[EpochTeam | BatchTeam | OneShotTeam]] = {
    "one-shot": OneShotTeam,
    "epoch": EpochTeam,
    "batch": BatchTeam,
}
