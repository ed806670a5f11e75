"""The one-shot schedule: each party fits a whole model to the gradient at the base rate.

Under `gradient_epsilon` that takes three steps, of which only the last makes a new version:

1. The encrypted gradient goes down, and the first set of masked sums comes up.
2. Those go down with noise, beside the gradient under a new key. The second set comes up.
3. Those go down with noise. The party fits its model, and sends its scores.

A gradient in the clear, as the label holder's own features always get, needs only the last step.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from flwr_vfl.errors import InputError, PartyError
from flwr_vfl.heads.head import Examples
from flwr_vfl.hooks.server import Blocks
from flwr_vfl.learners.cross_fitting import CrossFitted
from flwr_vfl.models.task import (
    LOSSES,
    Loss,
    Task,
    as_outputs,
    encode_targets,
    score_count,
    weighted_mean,
)
from flwr_vfl.protocol.lattice import CiphertextError
from flwr_vfl.protocol.messages import Count, Embeddings, Gradient, Start, Step, array_of
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.schedules.party import PartySchedule
from flwr_vfl.schedules.plan import OWN_FEATURES, TeamPlan
from flwr_vfl.schedules.private_gradient import SETS, PrivateGradient
from flwr_vfl.schedules.schedule import Schedule
from flwr_vfl.schedules.team import Team
from flwr_vfl.store import storage

if TYPE_CHECKING:
    from flwr_vfl.schedules.party_sums import PartySums

MAX_SCORES = 256
_SMALLEST_SHARE = 1e-6

Deviation = Annotated[float, Field(gt=0, lt=1e9)]


class OneShotStart(Start):
    """The `loss` whose gradient will come, and how many `scores` a row has."""

    loss: Loss
    scores: Annotated[int, Field(ge=1, le=MAX_SCORES)]


class OneShotStep(Step):
    """Either the clear `gradient` with any `sample_weights`, or one `stage` of the sums.

    Attributes
    ----------
    base, deviations
        The bounded targets' noisy means, and the deviation of the noise in their total and in each
        set of sums.
    ciphertexts, integers : Tensor
        The gradient that the next set is summed against. Only a simulation sends it unencrypted.
    sums : Tensor
        The last set, still masked, with noise. It is flat, so that no `wire` rounds it.
    """

    gradient: Gradient | None = None
    sample_weights: Annotated[Tensor, array_of(1, torch.float32)] | None = None
    stage: Annotated[int, Field(ge=0, le=SETS)] = SETS
    base: Annotated[Tensor, array_of(1, torch.float64)] | None = None
    deviations: tuple[Deviation, Deviation, Deviation] | None = None
    ciphertexts: Annotated[Tensor, array_of(1, torch.uint8)] | None = None
    integers: Annotated[Tensor, array_of(2, torch.int32)] | None = None
    sums: Annotated[Tensor, array_of(1, torch.float64)] | None = None


class OneShotReply(Embeddings):
    """Scores, or before the last stage the masked `sums` of this many `features`."""

    sums: Tensor | None = None
    features: Count = 0


class _MeanScores(nn.Module):
    """The base rate's scores plus the mean of the parties'. It gives the round a loss, unfitted."""

    def __init__(self, task: Task, train: Examples) -> None:
        super().__init__()
        self._task, self._base = task, task.baseline(train.targets, train.weights)

    def forward(self, features: Tensor) -> Tensor:
        scores = features.unflatten(1, (-1, score_count(self._task))).mean(1)
        return as_outputs(self._task, scores) + self._base


class OneShotTeam(Team):
    """No party's gradient depends on another party, whichever team it is in."""

    _stage = 0
    _noisy: Mapping[str, Tensor] = {}

    @classmethod
    def start_fields(cls, party: str, parties: Sequence[str], plan: TeamPlan) -> dict[str, Any]:
        """Return the loss, and how many scores a row has."""
        if plan.task.outputs > MAX_SCORES:
            raise InputError(
                f"The one-shot schedule takes up to {MAX_SCORES} classes or targets, and this task "
                f"has {plan.task.outputs:,}. Merge rare classes, or set schedule = 'epoch'."
            )
        return {"loss": LOSSES[plan.task.kind], "scores": score_count(plan.task)}

    @property
    def asked(self) -> list[str]:
        """Before the last stage, only the parties that compute sums."""
        return [p for p in self.present if p in self._private or self._stage == SETS]

    def step_fields(self, party: str) -> dict[str, Any]:
        """Return the fields of a party's next ``Step`` request."""
        fields = super().step_fields(party)
        if (private := self._private.get(party)) is None:
            weights = self.plan.own_weights if party == OWN_FEATURES else self.plan.weights
            own = None if weights is None else weights[self._rows(party)].float()
            return fields | {"sample_weights": own}
        gradient = fields.pop("gradient")
        fields |= private.terms() | {"stage": self._stage, "sums": self._noisy.get(party)}
        return fields | (private.request(gradient) if self._stage < SETS else {})

    def receive(self, replies: Mapping[str, Embeddings]) -> None:
        """Prepare the gradients after ``Start``, add noise to sums, or take the final scores."""
        if not self._gradients:
            self._prepare_gradients()
        elif self._stage < SETS:
            self._noisy = {party: self._add_noise(party, replies) for party in self.asked}
            self._stage += 1
        else:
            progress = self.progress
            progress.version = progress.epoch = progress.version + 1
            sent = {party: reply.embeddings for party, reply in replies.items()}
            train = self._examples(sent, self.train, "train")[2]
            self._validate(replies, _MeanScores(self.task, train))
            progress.done = True

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return all that is needed to send the next requests again, the noisy sums included."""
        fields, tensors = super().state()
        return fields, tensors | storage.nest("sums", self._noisy) | {
            "stage": torch.tensor(self._stage)
        }

    def load_state(self, fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Restore what `state` returned."""
        super().load_state(fields, tensors)
        self._noisy, self._stage = storage.unnest("sums", tensors), int(tensors.get("stage", SETS))

    @cached_property
    def _private(self) -> dict[str, PrivateGradient]:
        if (epsilon := self.plan.settings.gradient_epsilon) == "off":
            return {}
        parties = (party for party in self.parties if party != OWN_FEATURES)
        return {p: PrivateGradient(self.plan, p, self._rows(p), epsilon) for p in parties}

    def _rows(self, party: str) -> Tensor:
        return self.train[self.overlap.held[party][self.train]]

    def _prepare_gradients(self) -> None:
        """Pass each party's gradient through the hooks. One that they mask becomes zero."""
        sizes = {p: (len(self._rows(p)), self._validator.widths[p]) for p in self.parties}
        zeros = {party: torch.zeros(size) for party, size in sizes.items()}
        blocks, context, _ = self._examples(zeros, self.train, "train")
        gradients: Blocks = {}
        for party, block in blocks.items():
            own = self._private[party].gradient if party in self._private else self._clear(party)
            gradients[party] = torch.zeros_like(block)
            gradients[party][self.overlap.held[party][self.train]] = own.to(block)
        self._send(torch.cat([*gradients.values()], 1), blocks, context)
        self._stage = 0 if self._private else SETS

    def _clear(self, party: str) -> Tensor:
        plan, rows, is_own = self.plan, self._rows(party), party == OWN_FEATURES
        weights = plan.own_weights if is_own else plan.weights
        targets = (plan.own_targets if is_own else plan.targets)[rows]
        targets = encode_targets(self.task, targets).double()
        base = weighted_mean(targets, None if weights is None else weights[rows]).nan_to_num()
        if not self.task.is_regression:
            # Never quite 0 or 1, or the gradient would no longer show the label.
            base = base.clamp(_SMALLEST_SHARE, 1 - _SMALLEST_SHARE)
        return base - targets

    def _add_noise(self, party: str, replies: Mapping[str, Embeddings]) -> Tensor:
        reply = replies.get(party)
        try:
            if not isinstance(reply, OneShotReply) or reply.sums is None:
                raise CiphertextError("it has none")
            return self._private[party].answer(self._stage, reply.sums, reply.features)
        except CiphertextError as error:
            raise PartyError(
                f"The party '{party}' sent an answer whose sums cannot be read: {error}. Run the "
                "same flwr_vfl on both sides.",
                party,
                Refusal.MALFORMED.name,
            ) from error


class OneShotSchedule(PartySchedule[OneShotStep]):
    """The gradient is of a known loss in the scores, which the learner then minimises itself."""

    _sums_state: dict[str, Tensor] = {}  # noqa: RUF012

    def start(self, request: Start) -> Embeddings:
        """Release nothing, since the gradient needs no embeddings."""
        self.versions.save(0, 0, self.model.learner.state() | self.model.hook_state())
        return self._reply()

    def step(self, request: OneShotStep) -> Embeddings:
        """Answer with a set of sums, or at the last stage fit the model and release its scores."""
        if request.version:
            raise RefusedError(Refusal.FINISHED)
        self._in_memory = None
        if request.stage == SETS:
            return super().step(request)
        state = self._load(0)
        sums = self._sums(request, self.model.prepare("train", *self.rows.part("train")).inputs)
        masked, features = sums.answer()
        self.versions.save(0, 0, state | storage.nest("sums", sums.state()))
        return self._reply(sums=masked, features=features)

    def _learn(self, request: OneShotStep) -> None:
        model, learner, loss = self.model, self.model.learner, self.rows.loss
        assert isinstance(learner, CrossFitted)
        assert loss is not None
        context = model.prepare("train", *self.rows.part("train"))
        if request.gradient is None:
            teacher = self._sums(request, context.inputs).finish()
            hooks = partial(model.receive, context=context) if model.hooks else None
            learner.imitate(teacher, context.inputs, loss, hooks)
            return
        gradient = self._checked(request.gradient, self.rows.train_rows)
        weights = request.sample_weights
        if weights is not None and not (
            len(weights) == len(gradient) and (weights.isfinite() & (weights >= 0)).all()
        ):
            raise RefusedError(Refusal.MALFORMED, "The sample weights do not fit the rows.")
        learner.solve(context.inputs, model.receive(gradient, context), loss, weights)

    def _embed_next(self, request: Start | OneShotStep) -> Tensor:
        return self.model.embed("train", *self.rows.part("train"))

    def _load_own_state(self, state: Mapping[str, Tensor]) -> None:
        self._sums_state = storage.unnest("sums", state)

    def _sums(self, request: OneShotStep, inputs: Tensor) -> "PartySums":
        from flwr_vfl.schedules.party_sums import PartySums

        assert self.rows.loss is not None
        return PartySums(self.model, inputs, self.rows.loss, request, self._sums_state)

    def _reply(self, **sums: Any) -> OneShotReply:
        width = self.model.width
        return OneShotReply(width=width, embeddings=self.model.example.new_zeros(0, width), **sums)


SCHEDULE = Schedule(
    OneShotTeam,
    OneShotSchedule,
    OneShotStep,
    OneShotStart,
    OneShotReply,
    rounds=1,
    sends_scores=True,
)
