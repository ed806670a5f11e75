"""The epoch schedule: one exchange carries the embeddings and gradients of all training rows."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from flwr_vfl.heads.head import Examples, draw_seed, head_inputs, step_head
from flwr_vfl.models.passes import (
    batch_size_for,
    draw_batches,
    set_learning_rate,
)
from flwr_vfl.protocol.messages import Embeddings, Gradient, Start, Step
from flwr_vfl.randomness import derive_generator, seeded
from flwr_vfl.schedules.party import PartySchedule
from flwr_vfl.schedules.schedule import Schedule
from flwr_vfl.schedules.team import HeadTeam

_MIN_HEAD_STEPS = 50
_GRADIENT_ROWS = 16_384


class EpochStep(Step):
    """The `gradient` of all training rows, and the share of its learning `rate` to use."""

    gradient: Gradient
    rate: Annotated[float, Field(gt=0, le=1)] = 1.0


class EpochTeam(HeadTeam):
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


class EpochSchedule(PartySchedule[EpochStep]):
    """Each gradient is about all training rows, and the learner takes many steps on it."""

    _sent: Tensor | None = None

    def _learn(self, request: EpochStep) -> None:
        model, gradient = self.model, self._checked(request.gradient, self.rows.train_rows)
        context = model.prepare("train", *self.rows.part("train"))
        gradient = model.receive(gradient, context)
        model.learner.follow(context.inputs, gradient, model.step, request.rate, self._sent)

    def _embed_next(self, request: Start | EpochStep) -> Tensor:
        embeddings = self.model.embed("train", *self.rows.part("train"))
        self._sent = None if self.model.alters_embeddings else embeddings
        return embeddings

    def _load_own_state(self, state: Mapping[str, Tensor]) -> None:
        self._sent = None


SCHEDULE = Schedule(EpochTeam, EpochSchedule, EpochStep, wire="int8")
