"""The label holder's half of the one-shot schedule."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from flwr_vfl.hooks.server import Blocks, HookContext
from flwr_vfl.models.additive import AdditiveHead, encode_targets, score_count
from flwr_vfl.models.heads import Examples
from flwr_vfl.protocol.messages import Embeddings, Loss
from flwr_vfl.randomness import derive_generator
from flwr_vfl.strategies.overlap import Overlap
from flwr_vfl.strategies.plan import TrainingPlan
from flwr_vfl.strategies.teams import Team

LOSSES: dict[str, Loss] = {"binary": "logistic", "multiclass": "softmax", "regression": "squared"}
# With the four exchanges around them, that makes ten.
_MOST_ROUNDS = 6


class OneShotTeam(Team):
    """Each party gets the loss's gradient in the scores, and answers with out-of-fold scores.

    A party alone is then done. In a team of several, each further round lets every party fit again
    on top of the others' points, until the validation loss stops falling.
    """

    trains_head = False

    @classmethod
    def start_fields(
        cls, parties: list[str], plan: TrainingPlan, overlap: Overlap
    ) -> dict[str, dict[str, Any]]:
        """Return the loss, and how many scores a row has."""
        task = plan.rows.task
        return {
            party: {"loss": LOSSES[task.kind], "scores": score_count(task)} for party in parties
        }

    def step_fields(self, party: str) -> dict[str, Any]:
        """Return the fields of a party's next ``Step`` request, with any sample weights."""
        weights, rows = (
            self.plan.rows.training_weights,
            self.train[self.overlap.held[party][self.train]],
        )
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
