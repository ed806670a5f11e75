"""A team is the parties that one head trains, with its own rows, random stream and stopping point.

Ordinary training has one team of all parties, and quarantine has one per party. Nothing in a
team depends on any party outside it.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor, nn

from flwr_vfl.data.labels.splitting import TRAIN, VALIDATION
from flwr_vfl.heads.head import Examples, measure_risk
from flwr_vfl.hooks.server import Blocks, HookContext, Phase, join, split_like
from flwr_vfl.models.passes import (
    build_optimizer,
    load_training_state,
    training_state,
)
from flwr_vfl.protocol.messages import Embeddings
from flwr_vfl.randomness import derive_generator
from flwr_vfl.schedules.plan import TeamPlan
from flwr_vfl.schedules.validator import EmbeddingValidator
from flwr_vfl.store import storage

# A first step that learnt a weak signal can still be overconfident, and raise the loss a little.
_UNTRAINED_PENALTY = 1.15


@dataclass
class Progress:
    """Where a team stands. Versions count the gradients that its parties have taken."""

    version: int = 0
    epoch: int = 0
    saved_version: int = 0
    best_version: int = 0
    best_risk: float = math.inf
    epochs_since_best: int = 0
    done: bool = False
    risk: float = math.nan


class Team(ABC):
    """The label holder's half of a schedule, for one team.

    Parameters
    ----------
    build_head : callable
        Returns the head for this team to train, if its schedule trains one.
    """

    def __init__(
        self,
        parties: Sequence[str],
        plan: TeamPlan,
        validator: EmbeddingValidator,
        build_head: Callable[[], nn.Module],
    ) -> None:
        self.parties, self.plan, self.overlap = list(parties), plan, plan.overlap
        self._validator, self.task, self.key = validator, plan.task, plan.key(parties)
        self.train = plan.overlap.of(parties, TRAIN)
        self.validation = plan.overlap.of(parties, VALIDATION)
        self.progress = Progress()
        self.gone: set[str] = set()
        self._gradients: dict[str, Tensor] = {}

    @classmethod
    def start_fields(cls, party: str, parties: Sequence[str], plan: TeamPlan) -> dict[str, Any]:
        """Return this schedule's own fields of the ``Start`` request for one of `parties`."""
        return {}

    @property
    def present(self) -> list[str]:
        """The parties that have not been given up."""
        return [party for party in self.parties if party not in self.gone]

    @property
    def asked(self) -> list[str]:
        """The parties that take part in the next exchange."""
        return self.present

    @abstractmethod
    def receive(self, replies: Mapping[str, Embeddings]) -> None:
        """Learn from the replies to ``Start`` or ``Step``, and prepare the next gradients."""

    def step_fields(self, party: str) -> dict[str, Any]:
        """Return the fields of a party's next ``Step`` request."""
        progress = self.progress
        return {
            "version": progress.version,
            "gradient": self._gradients[party],
            "keep": (progress.best_version, progress.saved_version),
        }

    def lose(self, party: str) -> None:
        """Go on without `party`. Earlier results relied on it, so they no longer count as best."""
        if party in self.parties and party not in self.gone:
            self.gone.add(party)
            self.progress.best_risk, self.progress.epochs_since_best = math.inf, 0
            self.progress.done |= self.gone == set(self.parties)

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return all that is needed to send the next requests again."""
        fields = asdict(self.progress) | {"saved_version": self.progress.version}
        return fields, storage.nest("gradients", self._gradients)

    def load_state(self, fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Restore what `state` returned."""
        self.progress = Progress(**fields)
        self._gradients = storage.unnest("gradients", tensors)

    def _examples(
        self, sent: Mapping[str, Tensor | None], rows: Tensor, phase: Phase
    ) -> tuple[Blocks, HookContext, Examples]:
        """Validate what was `sent` for `rows`, and run the hooks on it."""
        held = self.overlap.holders(self.parties, rows)
        for party in self.gone:
            held[:, self.parties.index(party)] = False
        blocks, mask = self._validator.place(sent, self.parties, held)
        targets = self.plan.targets[rows].to(mask.device)
        weights = self.plan.weights
        weights = None if weights is None else weights[rows].to(mask.device)
        context = HookContext(
            phase,
            self.parties,
            mask,
            task=self.task,
            rows=rows,
            targets=targets,
            weights=weights,
            trusted=self.plan.trusted,
            generator=derive_generator(self.key, phase, self.progress.version),
        )
        blocks = self.plan.pipeline.on_embeddings(blocks, context)
        return blocks, context, Examples(join(blocks), targets, context.mask, weights)

    def _send(self, gradient: Tensor, blocks: Blocks, context: HookContext) -> None:
        """Keep each party's share of `gradient`: its columns, and the rows that it holds."""
        gradients = self.plan.pipeline.on_gradients(split_like(gradient, blocks), context)
        held = self.overlap.held
        self._gradients = {p: gradients[p].cpu()[held[p][context.rows]] for p in self.parties}

    def _validate(self, replies: Mapping[str, Embeddings], head: nn.Module) -> None:
        """Score this version on the validation rows, and decide whether to go on."""
        progress, patience = self.progress, self.plan.settings.early_stopping
        if len(self.validation):
            sent = {party: reply.validation for party, reply in replies.items()}
            examples = self._examples(sent, self.validation, "validation")[2]
            progress.risk = measure_risk(head, self.task, examples)
        progress.epochs_since_best += 1
        judged = patience and len(self.validation) and self._has_best
        if not judged or progress.risk < progress.best_risk:
            penalty = 1 if progress.version else _UNTRAINED_PENALTY
            progress.best_risk, progress.best_version = penalty * progress.risk, progress.version
            progress.epochs_since_best = 0
            self._keep_best()
        stale = bool(patience) and progress.epochs_since_best >= patience
        progress.done = stale or progress.epoch >= self.plan.rounds

    @property
    def _has_best(self) -> bool:
        return self.progress.best_version > 0

    def _keep_best(self) -> None:  # noqa: B027
        """Keep whatever goes with the version that has just become the best."""


class HeadTeam(Team):
    """A team that trains a head on its parties' embeddings, and sends them its gradients."""

    head: nn.Module

    def __init__(
        self,
        parties: Sequence[str],
        plan: TeamPlan,
        validator: EmbeddingValidator,
        build_head: Callable[[], nn.Module],
    ) -> None:
        super().__init__(parties, plan, validator, build_head)
        self.head, settings = build_head(), plan.settings
        self.optimizer = build_optimizer(self.head, settings.optimizer, settings.learning_rate)
        self.best_weights: dict[str, Tensor] = {}

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return all that is needed to send the next requests again."""
        fields, tensors = super().state()
        tensors |= training_state(self.head, self.optimizer)
        return fields, tensors | storage.nest("best", self.best_weights)

    def load_state(self, fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Restore what `state` returned."""
        super().load_state(fields, tensors)
        load_training_state(self.head, self.optimizer, tensors)
        self.best_weights = storage.unnest("best", tensors)

    @property
    def _has_best(self) -> bool:
        return bool(self.best_weights)

    def _keep_best(self) -> None:
        self.best_weights = copy.deepcopy(self.head.state_dict())
