"""The batch schedule: classic split learning, with one exchange for each batch."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from flwr_vfl.data.labels.splitting import TRAIN
from flwr_vfl.errors import InputError
from flwr_vfl.heads.head import head_inputs
from flwr_vfl.hooks.party import PartyContext
from flwr_vfl.learners.bottom import BottomLearner
from flwr_vfl.models.passes import draw_batches, forward_training
from flwr_vfl.protocol.matching import check_positions
from flwr_vfl.protocol.messages import Embeddings, Gradient, Rows, Start, Step
from flwr_vfl.randomness import derive_generator, derive_seed, seeded
from flwr_vfl.schedules.party import PartySchedule
from flwr_vfl.schedules.plan import TeamPlan
from flwr_vfl.schedules.schedule import Schedule
from flwr_vfl.schedules.team import HeadTeam


class BatchStart(Start):
    """`batch` has the positions, among the training rows, to embed first."""

    batch: Rows


class BatchStep(Step):
    """The `gradient` of the last batch, and the `batch` to embed next."""

    gradient: Gradient
    batch: Rows
    ends_epoch: bool

    @property
    def completes_round(self) -> bool:
        """Whether this is an epoch's last batch."""
        return self.ends_epoch


class BatchTeam(HeadTeam):
    """Classic split learning. One batch's gradient and the request for the next share a message.

    Version ``v`` embeds batch ``v``, counting batches across epochs.
    """

    @classmethod
    def start_fields(cls, party: str, parties: Sequence[str], plan: TeamPlan) -> dict[str, Any]:
        """Return the party's first `batch`."""
        return {"batch": BatchOrder(parties, plan).of_party(party, 0)}

    @cached_property
    def order(self) -> "BatchOrder":
        """The team's batches."""
        return BatchOrder(self.parties, self.plan)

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

    def __init__(self, parties: Sequence[str], plan: TeamPlan) -> None:
        held = plan.overlap.holders(parties, plan.overlap.of(parties, TRAIN))
        self._key, self._rows, self._size = (
            plan.key(parties),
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


class BatchSchedule(PartySchedule[BatchStep]):
    """Each gradient is about one batch, and is backpropagated through the bottom once."""

    _batch: Tensor
    _sent: tuple[PartyContext, Tensor] | None = None

    def start(self, request: Start) -> Embeddings:
        """Release the embeddings of the first batch."""
        return self._publish(request, validate=False, store=True)

    def _learn(self, request: BatchStep) -> None:
        if len(gradient := self._checked(request.gradient, len(self._batch))):
            context, outputs = self._sent or self._forward()
            self._learner.backward(context.inputs, outputs, self.model.receive(gradient, context))

    def _embed_next(self, request: Start | BatchStep) -> Tensor:
        assert isinstance(request, BatchStart | BatchStep)
        check_positions(request.batch, self.rows.train_rows)
        self._batch, self._sent = request.batch, None
        if not len(self._batch):
            return self.model.example.new_zeros(0, self.model.width)
        context, outputs = self._sent = self._forward()
        return self.model.release(outputs.detach(), context, batch=True)

    def _own_state(self) -> dict[str, Tensor]:
        return {"batch": self._batch}

    def _load_own_state(self, state: Mapping[str, Tensor]) -> None:
        self._batch, self._sent = state["batch"], None

    @property
    def _learner(self) -> BottomLearner:
        if not isinstance(self.model.learner, BottomLearner):
            raise InputError("The batch schedule needs a torch bottom. Use another schedule.")
        return self.model.learner

    def _forward(self) -> tuple[PartyContext, Tensor]:
        ids = [self.rows.ids[row] for row in self._batch.tolist()]
        inputs = self.rows.inputs.index_select(0, self._batch.to(self.rows.inputs.device))
        context = self.model.prepare("train", ids, inputs)
        return context, self._learner.forward(context.inputs, self.model.step)


SCHEDULE = Schedule(
    BatchTeam,
    BatchSchedule,
    BatchStep,
    BatchStart,
)
