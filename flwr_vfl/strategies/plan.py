"""What is settled about a training before any party is asked anything."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from flwr_vfl.data.labels.reading import read_labels
from flwr_vfl.errors import InputError
from flwr_vfl.hooks.pipeline import Pipeline
from flwr_vfl.model_settings import OWN_FEATURES, StrategySettings
from flwr_vfl.prediction.hook_lists import build_hooks
from flwr_vfl.randomness import derive_key
from flwr_vfl.schedules import SCHEDULES
from flwr_vfl.schedules.overlap import Overlap
from flwr_vfl.schedules.plan import TeamPlan
from flwr_vfl.schedules.schedule import Schedule
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderModelFiles, HolderStore
from flwr_vfl.strategies.rows import JobRows
from flwr_vfl.transport.settings import CONNECTION

# A training that began in format 1 or 2 keeps its values of these, unless others are given.
_CHANGED_DEFAULTS = ("max_categories", "schedule", "wire", "learner", "gradient_epsilon")


@dataclass(frozen=True)
class TrainingPlan:
    """The label holder's rows, settings and hooks for one training.

    Attributes
    ----------
    folder : Path
        The model's folder in the label holder's store.
    model : str
        The model's id, by which the parties know it.
    job : dict
        The settings that a resumed training must share with its checkpoint, as JSON.
    digest : str
        A keyed digest of `job` as it was when the training began. Every party records it.
    labels_digest : str
        A resumed training must share it too.
    format : int
        The stored format that the training began in.
    preprocessing : dict, optional
        Of the label holder's own features, once a checkpoint has it.
    """

    rows: JobRows
    settings: StrategySettings
    pipeline: Pipeline
    secret: bytes
    rounds: int
    folder: Path
    model: str
    job: dict[str, Any]
    digest: str
    labels_digest: str
    format: int = storage.FORMAT_VERSION
    preprocessing: dict[str, Any] | None = None

    @classmethod
    def create(
        cls,
        labels: object,
        settings: StrategySettings,
        parties: Sequence[str],
        rounds: int,
        store: Path,
        folder: Path,
    ) -> Self:
        """Read and split the labels, and return the plan of a new training."""
        read, pipeline = read_labels(labels, settings), Pipeline(build_hooks(settings))
        secret = storage.keep_secret(HolderStore(store).secret, secrets.token_bytes(32))
        rows = JobRows(read, settings, secret)
        job = {key: value for key, value in settings.stored().items() if key not in CONNECTION}
        job = json.loads(json.dumps(job | {"parties": parties, "rounds": rounds}))
        model = secrets.token_hex(16)
        digest = derive_key(secret, json.dumps(job, sort_keys=True)).hex()
        return cls(
            rows, settings, pipeline, secret, rounds, folder, model, job, digest, rows.digest()
        )

    def resumed(self, checkpoint: Mapping[str, Any]) -> Self:
        """Return the plan that a checkpoint was made under, or refuse if this one differs."""
        then, job, settings, rows = checkpoint["job"], self.job, self.settings, self.rows
        defaults = json.loads(json.dumps(StrategySettings(target="y").stored()))
        if checkpoint["format"] < 3:
            rows = JobRows(rows.labels, settings, self.secret, is_old=True)
            kept = {key: then[key] for key in _CHANGED_DEFAULTS if job[key] == defaults[key]}
            parsed = StrategySettings(target="y", **kept)
            job, settings = (
                job | kept,
                settings.model_copy(update={k: getattr(parsed, k) for k in kept}),
            )
        # A key that came later cannot have been set.
        then = defaults | then
        changed = [key for key, value in job.items() if then[key] != value]
        if changed or checkpoint["labels"] != rows.digest():
            what = f"other settings ({', '.join(changed)})" if changed else "other labels"
            raise InputError(
                f"{self.folder} holds an unfinished training with {what}. Restore them to resume "
                "it, or train under another name or into another folder."
            )
        return replace(
            self,
            rows=rows,
            labels_digest=checkpoint["labels"],
            job=job,
            settings=settings,
            preprocessing=checkpoint.get("preprocessing"),
            model=checkpoint["model"],
            digest=checkpoint["digest"],
            format=checkpoint["format"],
        )

    @property
    def trusted(self) -> Sequence[str]:
        """The parties that are assumed never to lie."""
        return (*self.settings.trusted, OWN_FEATURES)

    @property
    def files(self) -> HolderModelFiles:
        """The files in `folder`."""
        return HolderModelFiles(self.folder)

    @property
    def schedule(self) -> Schedule:
        """The schedule that the settings name."""
        return SCHEDULES[self.settings.schedule]

    def for_teams(self, overlap: Overlap) -> TeamPlan:
        """Return what the teams need, once it is known who holds which row."""
        rows = self.rows
        return TeamPlan(
            settings=self.settings,
            task=rows.task,
            targets=rows.training_targets,
            weights=rows.training_weights,
            labels=rows.training_labels,
            label_weights=rows.label_weights,
            own_targets=rows.targets,
            own_weights=rows.weights,
            overlap=overlap,
            pipeline=self.pipeline,
            trusted=self.trusted,
            secret=self.secret,
            rounds=self.rounds,
            model=self.model,
        )

    def header(self, party: str, attempt: int, number: int) -> dict[str, Any]:
        """Return the fields that every training request has."""
        model = {"party": party, "model": self.model, "manifest": self.digest}
        return model | {"attempt": attempt, "number": number}
