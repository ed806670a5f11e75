"""The one-shot schedule: a party gets one gradient, and fits a whole model to it."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from flwr_vfl.errors import InputError
from flwr_vfl.heads.additive import AdditiveHead
from flwr_vfl.heads.head import Examples
from flwr_vfl.hooks.server import Blocks, HookContext
from flwr_vfl.learners.cross_fitting import CrossFitted
from flwr_vfl.models.task import LOSSES, Loss, encode_targets, score_count
from flwr_vfl.protocol.messages import Embeddings, Gradient, Start, Step, array_of
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.randomness import derive_generator
from flwr_vfl.schedules.party import PartySchedule
from flwr_vfl.schedules.plan import TeamPlan
from flwr_vfl.schedules.schedule import Schedule
from flwr_vfl.schedules.team import Team

MAX_SCORES = 256
# With the four exchanges around them, that makes ten.
_MOST_ROUNDS = 6


class OneShotStart(Start):
    """The `loss` whose gradient will come, and how many `scores` a row has."""

    loss: Loss
    scores: Annotated[int, Field(ge=1, le=MAX_SCORES)]


class OneShotStep(Step):
    """The loss's `gradient` in each training row's scores, and any weight of each row."""

    gradient: Gradient
    sample_weights: Annotated[Tensor, array_of(1, torch.float32)] | None = None


class OneShotTeam(Team):
    """Each party gets the loss's gradient in the scores, and answers with out-of-fold scores.

    A party alone is then done. In a team of several, each further round lets every party fit again
    on top of the others' points, until the validation loss stops falling.
    """

    @classmethod
    def start_fields(cls, party: str, parties: Sequence[str], plan: TeamPlan) -> dict[str, Any]:
        """Return the loss, and how many scores a row has."""
        if plan.task.outputs > MAX_SCORES:
            raise InputError(
                f"The one-shot schedule takes up to {MAX_SCORES} classes or targets, and this task "
                f"has {plan.task.outputs:,}. Train without --scorecard."
            )
        return {"loss": LOSSES[plan.task.kind], "scores": score_count(plan.task)}

    def step_fields(self, party: str) -> dict[str, Any]:
        """Return the fields of a party's next ``Step`` request, with any sample weights."""
        weights, rows = self.plan.weights, self.train[self.overlap.held[party][self.train]]
        own = None if weights is None else weights[rows].float()
        return super().step_fields(party) | {"sample_weights": own}

    def receive(self, replies: Mapping[str, Embeddings]) -> None:
        """Learn from the replies to ``Start`` or ``Step``, and prepare the next gradients."""
        progress, widths = self.progress, {p: self._validator.widths[p] for p in self.parties}
        if is_fitted := bool(self._gradients):
            progress.version = progress.epoch = progress.version + 1
            sent = {party: reply.embeddings for party, reply in replies.items()}
        else:
            counts = self.overlap.holders(self.parties, self.train).sum(0).tolist()
            sent = {p: torch.zeros(n, widths[p]) for p, n in zip(widths, counts, strict=True)}
        blocks, context, examples = self._examples(sent, self.train, "train")
        head = AdditiveHead(widths, self.task, takes_scores=True).to(examples.features)
        head.fit(examples, examples, derive_generator(self.key, "head", progress.version))
        if is_fitted:
            self._validate(replies, head)
            is_stale = progress.epochs_since_best > 0 or progress.epoch >= _MOST_ROUNDS
            progress.done |= is_stale or len(self.present) == 1
        if not progress.done:
            self._send_gradients(head, examples, blocks, context)

    def _send_gradients(
        self, head: AdditiveHead, rows: Examples, blocks: Blocks, context: HookContext
    ) -> None:
        """Prepare each party's gradient, at the joint score without that party's own points."""
        points, task = head.points(rows.features, context.mask), self.task
        others: Tensor = head.base + points.sum(1, keepdim=True) - points
        if not task.is_regression:
            others = others.sigmoid() if task.kind == "binary" else others.softmax(2)
            # Never quite 0 or 1, or the gradient would no longer show the label.
            others = others.clamp(1e-6, 1 - 1e-6)
        gradient = others - encode_targets(task, rows.targets)[:, None]
        # A row that a hook masked has a gradient of zero, which says that there is nothing to fit.
        self._send(gradient.flatten(1), blocks, context)


class OneShotSchedule(PartySchedule[OneShotStep]):
    """Each gradient is of a known loss in the scores, which the learner then minimises itself."""

    def start(self, request: Start) -> Embeddings:
        """Release nothing, since the first gradient needs no embeddings."""
        model = self.model
        self.versions.save(0, 0, model.learner.state() | model.hook_state())
        return Embeddings(width=model.width, embeddings=model.example.new_zeros(0, model.width))

    def _learn(self, request: OneShotStep) -> None:
        gradient = self._checked(request.gradient, self.rows.train_rows)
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

    def _embed_next(self, request: Start | OneShotStep) -> Tensor:
        return self.model.embed("train", *self.rows.part("train"))


SCHEDULE = Schedule(OneShotTeam, OneShotSchedule, OneShotStep, OneShotStart, sends_scores=True)
