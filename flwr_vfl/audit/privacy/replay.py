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
from flwr_vfl.clients.model import PartyModel, Record
from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.learners.kernel.model import SumsFit
from flwr_vfl.protocol.messages import MAX_WIDTH, Request
from flwr_vfl.schedules.one_shot import OneShotStep
from flwr_vfl.schedules.overlap import Overlap
from flwr_vfl.schedules.party_sums import PartySums
from flwr_vfl.schedules.plan import TeamPlan
from flwr_vfl.schedules.versions import FileVersions
from flwr_vfl.simulation.job import Job, strategy_of
from flwr_vfl.simulation.parties import local_grid, own_logs, party_node
from flwr_vfl.store import storage
from flwr_vfl.store.layout import JobFolder
from flwr_vfl.strategies.plan import TrainingPlan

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
    sums : SumsFit, optional
        If the party learnt from noisy sums, its features and the sums that came back.
    """

    subject: Subject
    transcript: Transcript
    rows: Tensor
    taught: Tensor
    preprocessor: Preprocessor
    secret: bytes
    sums: SumsFit | None

    def own_scorer(self) -> Scorer:
        """Return a scorer in the very scaling that the party's bottom was given."""
        return self.subject.scored_with(self.preprocessor)


@dataclass
class Replay:
    """A copy's test scores, what each party's side of it showed, and the label holder's plan."""

    test: dict[str, float]
    captures: dict[str, Capture]
    plan: TeamPlan


def replay(subjects: Sequence[Subject], keys: Mapping[str, Any]) -> Replay:
    """Train on `subjects` with the label holder's `keys`, in stores that are then deleted."""
    with tempfile.TemporaryDirectory(prefix="flwr-vfl-audit-") as out:
        parties = {subject.name: subject.as_party() for subject in subjects}
        job = Job.parse({**_COPY, **keys, "parties": parties, "out": Path(out)}, "the audit's copy")
        nodes = {name: party_node(job, name, resident=True) for name in job.names}
        grid, strategy = local_grid(list(nodes.values())), strategy_of(job)
        strategy.settings = strategy.settings.simulated(encrypts=False)
        last_stages: dict[str, tuple[OneShotStep, dict[str, Tensor]]] = {}

        def keep_sums(request: Request) -> None:
            """Take what a party has of its sums, before finishing deletes it."""
            if isinstance(request, OneShotStep) and request.sums is not None:
                files = nodes[request.party].store.files.model(request.model)
                last_stages[request.party] = request, FileVersions(files).load(0)[1]

        transcripts = eavesdrop(grid, keep_sums)
        with unlogged(), own_logs({name: node.store for name, node in nodes.items()}):
            strategy.start(grid, num_rounds=job.rounds)
        server, captures, held = JobFolder(job.out).server, {}, {}
        plan = TrainingPlan.create(job.labels, strategy.settings, job.names, 1, server, server)
        for subject in subjects:
            store = nodes[subject.name].store
            record, tensors = Record.load(store.files.model_folders()[0])
            ids = pd.Index(subject.table.ids[tensors["rows"].numpy()])
            labelled = torch.from_numpy(pd.Index(plan.rows.ids).get_indexer(ids))
            held[subject.name] = torch.isin(torch.arange(len(plan.rows.ids)), labelled)
            capture = captures[subject.name] = Capture(
                subject,
                transcripts[subject.name],
                tensors["rows"],
                plan.rows.training_targets[labelled],
                Preprocessor.from_state(record.preprocessing),
                store.secret,
                None,
            )
            if subject.name in last_stages:
                model = PartyModel(record, subject.settings, store)
                capture.sums = _sums_of(capture, model, *last_stages[subject.name])
    return Replay(
        strategy.metrics["test"], captures, plan.for_teams(Overlap(plan.rows.split, held))
    )


def _sums_of(
    capture: Capture, model: PartyModel, request: OneShotStep, state: dict[str, Tensor]
) -> SumsFit:
    """Read the last sums as the party did, from its stored `state` before that `request`."""
    rows, loss = capture.rows[: model.record.train_rows], model.record.loss
    assert loss is not None
    ids = capture.subject.table.ids[rows.numpy()].tolist()
    inputs = model.prepare("train", ids, capture.own_scorer().inputs[rows]).inputs
    return PartySums(model, inputs, loss, request, storage.unnest("sums", state)).fit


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
