"""What is settled about a training before any party is asked anything."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from flwr_vfl import storage
from flwr_vfl.data.labels.reading import read_labels
from flwr_vfl.errors import InputError
from flwr_vfl.hooks.pipeline import Pipeline
from flwr_vfl.randomness import derive_key
from flwr_vfl.strategies.hook_lists import build_hooks
from flwr_vfl.strategies.rows import JobRows
from flwr_vfl.strategies.settings import OWN_FEATURES, StrategySettings
from flwr_vfl.transport.settings import CONNECTION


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
    labels_digest : str
        Likewise for the labels.
    """

    rows: JobRows
    settings: StrategySettings
    pipeline: Pipeline
    secret: bytes
    rounds: int
    folder: Path
    model: str
    job: dict[str, Any]
    labels_digest: str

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
        secret = storage.keep_secret(store, secrets.token_bytes(32))
        rows = JobRows(read, settings, secret)
        job = {key: value for key, value in settings.stored().items() if key not in CONNECTION}
        job = json.loads(json.dumps(job | {"parties": parties, "rounds": rounds}))
        model = secrets.token_hex(16)
        return cls(rows, settings, pipeline, secret, rounds, folder, model, job, rows.digest())

    def resumed(self, checkpoint: Mapping[str, Any]) -> Self:
        """Return the plan that a checkpoint was made under, or refuse if this one differs."""
        # A checkpoint lacks the settings that came after it, and was trained with their defaults.
        then = StrategySettings(target=self.settings.target).stored() | checkpoint["job"]
        changed = [key for key, value in self.job.items() if then[key] != value]
        if changed or checkpoint["labels"] != self.labels_digest:
            what = f"other settings ({', '.join(changed)})" if changed else "other labels"
            raise InputError(
                f"{self.folder} holds an unfinished training with {what}. Restore them to resume "
                "it, or train under another name or into another folder."
            )
        return replace(self, model=checkpoint["model"], job=checkpoint["job"])

    @cached_property
    def digest(self) -> str:
        """A keyed digest of `job`, which every party records."""
        return derive_key(self.secret, json.dumps(self.job, sort_keys=True)).hex()

    @property
    def trusted(self) -> Sequence[str]:
        """The parties that are assumed never to lie."""
        return (*self.settings.trusted, OWN_FEATURES)

    @property
    def is_format_1(self) -> bool:
        """Whether the training began in stored format 1, whose preprocessing it must keep."""
        return "placeholders" not in self.job

    def header(self, party: str, attempt: int, number: int) -> dict[str, Any]:
        """Return the fields that every training request has."""
        model = {"party": party, "model": self.model, "manifest": self.digest}
        return model | {"attempt": attempt, "number": number}
