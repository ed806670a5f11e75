"""One training in progress: its teams, the requests they need next, and its checkpoint."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Self

from torch import Tensor, nn

from flwr_vfl.errors import InputError
from flwr_vfl.heads.final import FinalHead
from flwr_vfl.heads.head import mlp_head
from flwr_vfl.model_settings import tensor_like
from flwr_vfl.protocol.messages import Embeddings, Finish, Step
from flwr_vfl.randomness import derive_seed, seeded
from flwr_vfl.schedules.overlap import Overlap
from flwr_vfl.schedules.plan import TeamPlan
from flwr_vfl.schedules.team import Team
from flwr_vfl.schedules.validator import EmbeddingValidator
from flwr_vfl.store import storage
from flwr_vfl.strategies.kept import KeptTeam
from flwr_vfl.strategies.own_features import OwnFeatures, prepare_own_features
from flwr_vfl.strategies.plan import TrainingPlan


@dataclass
class TrainingLog:
    """What the metrics report about the course of a training, over all its attempts.

    Attributes
    ----------
    rows : dict
        For each party, how many of its rows were ``matched`` and how many ``dropped``.
    absent : dict
        For each party that was given up, why.
    history : list
        One entry a round.
    """

    rows: dict[str, dict[str, int]]
    notes: list[str]
    absent: dict[str, str] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    exchanges: int = 0
    bytes: int = 0
    seconds: float = 0.0


def teams_to_train(plan: TrainingPlan, overlap: Overlap, kept: Collection[str]) -> list[list[str]]:
    """Return the teams of the parties that are not `kept`."""
    trained = [party for party in overlap.parties if party not in kept]
    return plan.pipeline.teams(trained) if trained else []


class TrainingState:
    """The heads and teams of one training, and nothing of how messages travel.

    Parameters
    ----------
    widths : mapping
        Of each party's embeddings, in the order of `overlap`.
    initial : mapping
        The final head's weights to start from, if not empty.
    attempt : int
        How often the training has been resumed.
    kept : collection of str
        The parties whose halves come from an earlier model. Their teams await `KeptTeam.keep`.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        overlap: Overlap,
        widths: Mapping[str, int],
        own: OwnFeatures | None,
        log: TrainingLog,
        initial: Mapping[str, Tensor],
        attempt: int = 0,
        kept: Collection[str] = (),
    ) -> None:
        self.plan, self.overlap, self.own, self.log = plan, overlap, own, log
        self.validator = EmbeddingValidator(dict(widths), tensor_like(plan.settings))
        self._attempt, self._number = attempt, 0
        self.head = self.fresh_head(overlap.parties)
        try:
            self.head.module.load_state_dict(initial or self.head.module.state_dict())
        except RuntimeError as error:
            raise InputError(
                f"initial_arrays are not this head's weights: {error} Pass an empty ArrayRecord "
                "for a fresh head."
            ) from error
        team_plan = plan.for_teams(overlap)
        self.teams: list[Team] = [
            plan.schedule.team(
                parties, team_plan, self.validator, partial(self._head_of_team, parties, team_plan)
            )
            for parties in teams_to_train(plan, overlap, kept)
        ]
        self.kept = {p: KeptTeam([p], team_plan, self.validator, nn.Identity) for p in sorted(kept)}
        self.teams += self.kept.values()

    @classmethod
    def resume(cls, plan: TrainingPlan) -> Self:
        """Go on from the checkpoint, as a new attempt that outranks any message still under way."""
        fields, tensors = storage.load(plan.files.checkpoint, "checkpoint")
        plan, widths, log = plan.resumed(fields), fields["widths"], TrainingLog(**fields["facts"])
        overlap = Overlap(plan.rows.split, {party: tensors[f"held/{party}"] for party in widths})
        own, notes = prepare_own_features(plan, storage.unnest("own", tensors))
        log.notes = list(dict.fromkeys(notes + log.notes))
        head = storage.unnest("head", tensors)
        state = cls(
            plan, overlap, widths, own, log, head, fields["attempt"] + 1, fields.get("kept", ())
        )
        state.validator.invalid.update(fields["invalid"])
        plan.pipeline.load_state_dict(tensors)
        for index, (team, progress) in enumerate(zip(state.teams, fields["teams"], strict=True)):
            team.load_state(progress, storage.unnest(f"teams/{index}", tensors))
            team.gone = set(team.parties) & set(log.absent)
        state.save()
        return state

    def save(self) -> None:
        """Write a checkpoint. Every team is between two epochs."""
        plan = self.plan
        tensors = plan.pipeline.state_dict() | storage.nest("held", self.overlap.held)
        tensors |= storage.nest("own", self.own.versions.tensors() if self.own else {})
        tensors |= storage.nest("head", self.head.module.state_dict())
        teams = []
        for index, team in enumerate(self.teams):
            progress, state = team.state()
            teams.append(progress)
            tensors |= storage.nest(f"teams/{index}", state)
        fields = {
            "job": plan.job,
            "digest": plan.digest,
            "format": plan.format,
            "labels": plan.labels_digest,
            "preprocessing": self.own.preprocessing if self.own else None,
            "model": plan.model,
            "attempt": self._attempt,
            "widths": self.validator.widths,
            "invalid": self.validator.invalid,
            "teams": teams,
            "kept": list(self.kept),
            "facts": asdict(self.log),
        }
        storage.save(plan.files.checkpoint, "checkpoint", fields, tensors)
        for team in self.teams:
            team.progress.saved_version = team.progress.version

    def fresh_head(self, parties: list[str]) -> FinalHead:
        """Return an unfitted final head for these parties."""
        plan, widths = self.plan, {party: self.validator.widths[party] for party in parties}
        with seeded(derive_seed(plan.secret, "final head")):
            return plan.settings.build_head(widths, plan.rows.task, self.validator.like)

    def due(self, epoch: int) -> list[Team]:
        """Return the teams that have yet to complete `epoch`."""
        return [t for t in self.teams if not t.progress.done and t.progress.epoch < epoch]

    def step_requests(self, epoch: int) -> dict[str, Step]:
        """Return the next request of every party that has yet to complete `epoch`."""
        self._number += 1
        step, name = self.plan.schedule.step, self.plan.settings.schedule
        return {
            party: step(**self._header(party), schedule=name, **team.step_fields(party))
            for team in self.due(epoch)
            for party in team.asked
        }

    def finish_requests(self) -> dict[str, Finish]:
        """Return the requests that freeze each party at its team's best version."""
        self._number += 1
        return {
            party: Finish(**self._header(party), version=team.progress.best_version)
            for team in self.teams
            for party in team.present
        }

    def receive(self, teams: list[Team], replies: Mapping[str, Embeddings]) -> None:
        """Hand each of `teams` its own parties' replies, and no others."""
        for team in teams:
            if not team.progress.done:
                team.receive({p: reply for p, reply in replies.items() if p in team.parties})

    def go_on_without(self, absent: Mapping[str, str]) -> None:
        """Take the parties that were given up out of their teams."""
        self.log.absent = dict(absent)
        for team in self.teams:
            for party in absent:
                team.lose(party)

    def record_round(self, number: int) -> float | None:
        """Add a completed round to the history, and return the teams' mean validation loss."""
        losses = {"|".join(team.parties): team.progress.risk for team in self.teams}
        losses = {name: loss for name, loss in losses.items() if math.isfinite(loss)}
        mean = sum(losses.values()) / len(losses) if losses else None
        self.log.history.append({"round": number, "validation_loss": mean, "teams": losses})
        return mean

    def _head_of_team(self, parties: list[str], plan: TeamPlan) -> nn.Module:
        """Return the final head if this team can train it, and else a temporary one."""
        if parties == self.overlap.parties and not self.head.has_points:
            return self.head.module
        inputs = sum(self.validator.widths[party] for party in parties)
        with seeded(derive_seed(plan.key(parties), "new head")):
            return mlp_head(inputs, self.plan.rows.task.outputs).to(self.validator.like)

    def _header(self, party: str) -> dict[str, Any]:
        return self.plan.header(party, self._attempt, self._number)
