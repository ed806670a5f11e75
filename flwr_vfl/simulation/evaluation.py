"""Evaluate the model in a simulated job's folder, with its parties in this process."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from flwr_vfl.clients.store import Store
from flwr_vfl.data.table import Table
from flwr_vfl.errors import InputError, explain_memory
from flwr_vfl.evaluation.comparison import EVERY_PARTY, Candidate, compare
from flwr_vfl.prediction.model import Manifest
from flwr_vfl.settings import suggest
from flwr_vfl.simulation.parties import own_logs, party_store
from flwr_vfl.simulation.prediction import SimulatedPredictor, model_name
from flwr_vfl.store import storage
from flwr_vfl.store.layout import JobFolder


@explain_memory()
def evaluate(
    folder: str | Path,
    parties: Mapping[str, object],
    *,
    labels: object,
    against: str | Path | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Score the model that `train` wrote into `folder` on the labelled rows that it has not seen.

    The result has ``rows``, ``left_out``, ``scores`` and their 95% ``intervals``.

    Parameters
    ----------
    parties : mapping
        As for `predict`. Each model takes those that it was trained with.
    labels
        The ids, the target and the label holder's own features, as for `train`.
    against : path, optional
        A second model's folder. Both are then scored on the rows that neither learnt from, and the
        result also has ``against``, ``difference`` and the paired ``difference_intervals``.
    **settings
        The prediction keys in ``docs/settings.md``, for both models.
    """
    folders = [Path(own).expanduser() for own in (folder, against) if own is not None]
    names = [_parties_of(own) for own in folders]
    for name in set(parties).difference(*names):
        known = sorted(set().union(*names))
        raise InputError(
            f"No model to evaluate has a party {name!r:.80}. {suggest(name, known)} Name a "
            "file's party as in --party NAME=FILE."
        )
    candidates = [
        _candidate(own, {name: parties[name] for name in parties if name in wanted}, settings)
        for own, wanted in zip(folders, names, strict=True)
    ]
    return compare(labels, *candidates)


@dataclass
class _Simulated(Candidate):
    """Quotes its parties' own logs in a refusal."""

    party_stores: Mapping[str, Store] = field(default_factory=dict)

    def predict(self, rows: Table) -> pd.DataFrame:
        with own_logs(self.party_stores):
            return super().predict(rows)


def _parties_of(folder: Path) -> set[str]:
    return set(Manifest.load(JobFolder(folder).holder.model(model_name(folder)).folder).weights)


def _candidate(folder: Path, parties: Mapping[str, object], keys: Mapping[str, Any]) -> Candidate:
    job = JobFolder(folder)
    labels = storage.load_json(job.job, "job").get("labels") if job.job.exists() else None
    return _Simulated(
        SimulatedPredictor(folder, parties, {**keys, **EVERY_PARTY}, one_call=True),
        job.server,
        [labels] if labels else [],
        {name: party_store(folder, name) for name in parties},
    )
