"""One training in progress: its teams, the requests they need next, and its checkpoint."""

import json
import secrets
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flwr_vfl import storage
from flwr_vfl.data.labels.splitting import TRAIN, VALIDATION
from flwr_vfl.errors import InputError
from flwr_vfl.models.bottoms import DEFAULT_WIDTH
from flwr_vfl.models.heads import mlp_head
from flwr_vfl.protocol.messages import Embeddings, Finish, Start, Step
from flwr_vfl.randomness import derive_key, derive_seed, seeded
from flwr_vfl.strategies.model import build_head
from flwr_vfl.strategies.own_features import OwnFeatures
from flwr_vfl.strategies.schedules import SCHEDULES
from flwr_vfl.strategies.settings import OWN_FEATURES, StrategySettings
from flwr_vfl.strategies.teams import Classroom, Team
from flwr_vfl.transport.settings import CONNECTION


class Session:
    """The state of one training, and nothing of how messages travel.

    Attributes
    ----------
    facts : dict
        What the summary reports and the teams do not hold: JSON, kept in the checkpoint.
    """

    def __init__(self, room: Classroom, folder: Path, parties: list[str]) -> None:
        self.room, self.folder = room, folder
        self.checkpoint = folder / "checkpoint.safetensors"
        job = {k: v for k, v in room.settings.stored().items() if k not in CONNECTION}
        self._job = json.loads(json.dumps(job | {"parties": parties, "rounds": room.rounds}))
        self.model = secrets.token_hex(16)
        self.attempt = self._number = 0
        self.teams: list[Team] = []
        self.facts: dict[str, Any] = {}
        self.own: OwnFeatures | None = None
        self.preprocessing: dict[str, Any] | None = None
        self.notes: list[str] = []
        self.head: nn.Module = nn.Identity()
        self._labels_digest = room.rows.digest()

    @cached_property
    def digest(self) -> str:
        """A keyed digest of the job's settings, which every party records."""
        return derive_key(self.room.secret, json.dumps(self._job, sort_keys=True)).hex()

    @property
    def parties(self) -> list[str]:
        """Every block's name, in the head's order."""
        return list(self.room.rows.held)

    def form_teams(self) -> None:
        """Create the teams, once it is known which parties hold which rows."""
        self._add_own_features()
        schedule = SCHEDULES[self.room.settings.schedule]
        self.teams = [schedule(t, self.room) for t in self.room.pipeline.teams(self.parties)]

    def build_heads(self, widths: Mapping[str, int], initial: Mapping[str, Tensor]) -> None:
        """Create the final head, and a temporary one for each team that is not all parties."""
        room, task = self.room, self.room.rows.task
        room.screen.widths = {party: widths.get(party, DEFAULT_WIDTH) for party in self.parties}
        self.head = self.fresh_head(self.parties)
        try:
            self.head.load_state_dict(initial or self.head.state_dict())
        except RuntimeError as error:
            raise InputError(
                f"initial_arrays are not this head's weights: {error} Pass an empty ArrayRecord "
                "for a fresh head."
            ) from error
        for team in self.teams:
            inputs = sum(room.screen.widths[party] for party in team.parties)
            with seeded(derive_seed(team.key, "new head")):
                temporary = mlp_head(inputs, task.outputs).to(room.screen.like)
            team.take_head(self.head if team.parties == self.parties else temporary)

    def fresh_head(self, parties: list[str]) -> nn.Module:
        """Return an unfitted final head for these parties."""
        room = self.room
        with seeded(derive_seed(room.secret, "final head")):
            inputs = sum(room.screen.widths[party] for party in parties)
            return build_head(room.settings, inputs, room.rows.task, room.screen.like)

    def start_requests(self, proofs: Mapping[str, tuple[Tensor, str]]) -> dict[str, Start]:
        """Return each party's first request, given its handles and the proof of their ids."""
        rows, settings = self.room.rows, self.room.settings
        own = torch.zeros(0, dtype=torch.int32), self.digest
        return {
            party: Start(
                **self._header(party),
                schedule=settings.schedule,
                encoding=settings.wire,
                handles=proofs.get(party, own)[0],
                proof=proofs.get(party, own)[1],
                train_rows=len(rows.of([party], TRAIN)),
                validation_rows=len(rows.of([party], VALIDATION)),
                batch=team.first_batch(party),
            )
            for team in self.teams
            for party in team.parties
        }

    def due(self, epoch: int) -> list[Team]:
        """Return the teams that have yet to complete `epoch`."""
        return [t for t in self.teams if not t.progress.done and t.progress.epoch < epoch]

    def step_requests(self, epoch: int) -> dict[str, Step]:
        """Return the next request of every party that has yet to complete `epoch`."""
        self._number += 1
        return {
            party: Step(**self._header(party), **team.step_fields(party))
            for team in self.due(epoch)
            for party in team.parties
            if party not in team.gone
        }

    def finish_requests(self) -> dict[str, Finish]:
        """Return the requests that freeze each party at its team's best version."""
        self._number += 1
        return {
            party: Finish(**self._header(party), version=team.progress.best_version)
            for team in self.teams
            for party in team.parties
            if party not in team.gone
        }

    def receive(self, teams: list[Team], replies: Mapping[str, Embeddings]) -> None:
        """Hand each of `teams` its own parties' replies, and no others."""
        for team in teams:
            if not team.progress.done:
                team.receive({p: reply for p, reply in replies.items() if p in team.parties})

    def save(self) -> None:
        """Write a checkpoint. Every team is between two epochs."""
        room = self.room
        tensors = room.pipeline.state_dict() | storage.nest("held", room.rows.held)
        tensors |= storage.nest("own", self.own.state() if self.own else {})
        tensors |= storage.nest("head", self.head.state_dict())
        teams = []
        for index, team in enumerate(self.teams):
            progress, state = team.state()
            teams.append(progress)
            tensors |= storage.nest(f"teams/{index}", state)
        fields = {
            "job": self._job,
            "labels": self._labels_digest,
            "model": self.model,
            "attempt": self.attempt,
            "widths": room.screen.widths,
            "invalid": room.screen.invalid,
            "teams": teams,
            "facts": self.facts,
        }
        storage.save(self.checkpoint, "checkpoint", fields, tensors)
        for team in self.teams:
            team.progress.saved_version = team.progress.version

    def resume(self) -> None:
        """Go on from the checkpoint, as a new attempt that outranks any message still about."""
        fields, tensors = storage.load(self.checkpoint, "checkpoint")
        # A checkpoint lacks the settings that came after it, and was trained with their defaults.
        then = StrategySettings(target=self.room.settings.target).stored() | fields["job"]
        changed = [key for key, value in self._job.items() if then[key] != value]
        self._job = fields["job"]
        if changed or fields["labels"] != self._labels_digest:
            what = f"other settings ({', '.join(changed)})" if changed else "other labels"
            raise InputError(
                f"{self.folder} holds an unfinished training with {what}. Restore them to resume "
                "it, or train under another name or into another folder."
            )
        room = self.room
        self.model, self.attempt, self.facts = (
            fields["model"],
            fields["attempt"] + 1,
            fields["facts"],
        )
        room.rows.held = {p: tensors[f"held/{p}"] for p in fields["widths"] if p != OWN_FEATURES}
        room.screen.invalid.update(fields["invalid"])
        self.form_teams()
        self.build_heads(fields["widths"], storage.unnest("head", tensors))
        room.pipeline.load_state_dict(tensors)
        if self.own:
            self.own.load_state(storage.unnest("own", tensors))
        for index, (team, progress) in enumerate(zip(self.teams, fields["teams"], strict=True)):
            team.load_state(progress, storage.unnest(f"teams/{index}", tensors))
            team.gone = set(team.parties) & set(self.facts["absent"])
        self.save()

    def _header(self, party: str) -> dict[str, Any]:
        return {
            "party": party,
            "model": self.model,
            "manifest": self.digest,
            "attempt": self.attempt,
            "number": self._number,
        }

    def _add_own_features(self) -> None:
        from flwr_vfl.data.features.preprocessing import NoFeaturesError, Preprocessor

        room, rows = self.room, self.room.rows
        table = rows.labels.features
        if table is None:
            return
        try:
            train = (rows.split == TRAIN).nonzero()[:, 0].numpy()
            format_1 = "placeholders" not in self._job
            preprocessor = Preprocessor.fit(table, train, room.settings, format_1=format_1)
        except NoFeaturesError:
            self.notes.append(f"{table.name}: none of its other columns is a usable feature.")
            return
        rows.held[OWN_FEATURES] = torch.ones_like(rows.split, dtype=torch.bool)
        inputs = torch.from_numpy(preprocessor.transform(table))[rows.in_order([OWN_FEATURES])]
        counts = len(train), int((rows.split == VALIDATION).sum())
        key = derive_key(room.secret, "own features")
        self.own = OwnFeatures(inputs.to(room.screen.like), counts, room.settings, key)
        self.preprocessing = preprocessor.state()
        self.notes += [*table.notes, *preprocessor.notes]
