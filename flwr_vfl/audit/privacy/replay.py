"""Train a throwaway copy through the real strategy and parties, and keep all that crosses."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from flwr_vfl.audit.privacy.scores import Scorer
from flwr_vfl.audit.privacy.subjects import Subject
from flwr_vfl.audit.privacy.transcript import Transcript, eavesdrop
from flwr_vfl.audit.section import unlogged
from flwr_vfl.clients.model import Record
from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.protocol.messages import MAX_WIDTH
from flwr_vfl.simulation.job import Job, rows_of, strategy_of
from flwr_vfl.simulation.parties import local_grid, own_logs, party_node

# The head takes no part in what a party releases, unless a defence is asked for.
_COPY = {"defense": "none", "seed": 0, "max_width": MAX_WIDTH}


@dataclass
class Capture:
    """One party's transcript, and the truth behind it, which only scoring may use.

    Attributes
    ----------
    rows : Tensor
        For each row of the transcript, its position in the subject's table.
    taught : Tensor
        For each of those, the target that its gradients were made from.
    """

    subject: Subject
    transcript: Transcript
    rows: Tensor
    taught: Tensor
    preprocessor: Preprocessor
    secret: bytes

    def own_scorer(self) -> Scorer:
        """Return a scorer in the very scaling that the party's bottom was given."""
        return self.subject.scored_with(self.preprocessor)


@dataclass
class Replay:
    """A copy's test scores, and what each party's side of it showed."""

    test: dict[str, float]
    captures: dict[str, Capture]


def replay(subjects: Sequence[Subject], keys: Mapping[str, Any]) -> Replay:
    """Train on `subjects` with the label holder's `keys`, in stores that are then deleted."""
    with tempfile.TemporaryDirectory(prefix="flwr-vfl-audit-") as out:
        parties = {subject.name: subject.as_party() for subject in subjects}
        if any(subject.settings.levels != "off" for subject in subjects):
            keys = {**keys, "schedule": "one-shot"}
        job = Job.parse({**_COPY, **keys, "parties": parties, "out": Path(out)}, "the audit's copy")
        nodes = {name: party_node(job, name, resident=True) for name in job.names}
        grid, strategy = local_grid(list(nodes.values())), strategy_of(job)
        transcripts = eavesdrop(grid)
        with unlogged(), own_logs({name: node.store for name, node in nodes.items()}):
            strategy.start(grid, num_rounds=job.rounds)
        labelled = rows_of(job)
        captures = {}
        for subject in subjects:
            store = nodes[subject.name].store
            record, tensors = Record.load(store.files.model_folders()[0])
            ids = pd.Index(subject.table.ids[tensors["rows"].numpy()])
            captures[subject.name] = Capture(
                subject,
                transcripts[subject.name],
                tensors["rows"],
                labelled.training_targets[
                    torch.from_numpy(pd.Index(labelled.ids).get_indexer(ids))
                ],
                Preprocessor.from_state(record.preprocessing),
                store.secret,
            )
    return Replay(strategy.metrics["test"], captures)


def class_labels(subject: Subject, parts: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return a job's keys for predicting the subject's classes, with its rows split as `parts`."""
    rows = torch.cat(list(parts.values())).numpy()
    labels = {
        "id": subject.table.ids[rows],
        "class": class_names(subject.classes[rows]),
        "part": [name for name, chosen in parts.items() for _ in range(len(chosen))],
    }
    reading = {"target": "class", "task": "multiclass", "split_column": "part"}
    return {"labels": pd.DataFrame(labels), **reading}


def class_names(classes: Tensor) -> list[str]:
    """Return labels that sort as their class numbers do."""
    return [f"c{number:06d}" for number in classes.tolist()]


def rounds_allowed(subjects: Sequence[Subject], wanted: int) -> int:
    """Return how many of the `wanted` rounds the parties' ``max_versions`` leave room for."""
    caps = [s.settings.max_versions - 1 for s in subjects if s.settings.max_versions]
    return max(1, min([wanted, *caps]))
