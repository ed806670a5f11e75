"""What is audited: a sample of a finished job, or of one party's file. Nothing here writes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from flwr_vfl.audit.privacy.passive import shuffled
from flwr_vfl.audit.privacy.replay import class_names
from flwr_vfl.audit.privacy.subjects import Subject, as_frame
from flwr_vfl.clients.model import newest_model
from flwr_vfl.clients.settings import PartySettings
from flwr_vfl.data.labels.reading import Labels, read_labels
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.data.table import Table
from flwr_vfl.devices import DeviceName
from flwr_vfl.errors import InputError
from flwr_vfl.hooks.party import PartyHook
from flwr_vfl.hooks.server import Hook
from flwr_vfl.model_settings import DEFAULT_ROUNDS, StrategySettings
from flwr_vfl.prediction.hook_lists import build_hooks
from flwr_vfl.store import storage
from flwr_vfl.store.layout import JobFolder

SAMPLE_ROWS = 8000
# What noisy sums cost and leak depends on the number of rows, so their copies get more.
_ROWS_FOR_SUMS = 30_000
_FEWEST_ROWS = 60
_STAND_IN_CLASSES = 4
_SHARES = {"validation_share": 0.1, "test_share": 0.3}
# The label holder's settings that shape what crosses. The others shape only its final model.
_TRAINING = (
    *("gradient_epsilon", "label_epsilon", "schedule", "batch_size", "early_stopping"),
    *("optimizer", "learning_rate", "precision", "wire", "learner", "monotone"),
)


@dataclass
class Case:
    """The parties to audit, and how to train copies of them.

    Attributes
    ----------
    keys : dict
        The label holder's keys for an honest copy.
    models : dict
        For each party that has one, the folder of its newest finished model.
    skipped : list of str
        What cannot be audited, and why.
    """

    subjects: list[Subject] = field(default_factory=list)
    keys: dict[str, Any] = field(default_factory=dict)
    models: dict[str, Path] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)


def job_case(folder: Path, device: DeviceName, *, most_rows: int | None = None) -> Case:
    """Return the case of a local job, without the parties whose data or module is gone.

    By default it has as many rows as a privacy audit of its schedule and task takes.
    """
    job = storage.load_json(JobFolder(folder).job, "job")
    # Older formats sent the gradient in the clear, and had no levels unless they say so.
    job.setdefault("gradient_epsilon", "off")
    given = {key: value for key, value in job.items() if key in StrategySettings.model_fields}
    settings = StrategySettings.parse(given, str(JobFolder(folder).job))
    try:
        labels = read_labels(_source(job["labels"]), settings)
        is_quick = settings.schedule == "one-shot" and labels.target.kind != "multiclass"
        most_rows = most_rows or (_ROWS_FOR_SUMS if is_quick else SAMPLE_ROWS)
        rows = shuffled(len(labels))[:most_rows].sort().values.numpy()
        classes = _classes(labels.values[rows])
        keys = _label_keys(labels, rows, classes, settings) | _training_keys(settings)
    except InputError as error:
        return Case(skipped=[f"The labels cannot be used. {error}"])
    case = Case(keys=keys | {"rounds": job["rounds"], "device": device})
    for name, stored in job["parties"].items():
        try:
            source = _source(stored.pop("data"))
            party = PartySettings.parse({"levels": "off"} | stored | {"device": device}, name)
            table = read_table(source, party)
            found = pd.Index(table.ids).get_indexer(pd.Index(labels.ids[rows]))
            held = torch.from_numpy(found >= 0)
            subject = Subject(name, party, table.take(found[found >= 0]), classes[held])
            _add(case, subject, newest_model(JobFolder(folder).party(name).folder))
        except InputError as error:
            case.skipped.append(f"'{name}' was not audited. {error}")
    if settings.schedule != "one-shot" and any(s.has_levels for s in case.subjects):
        # An older format allowed levels under any schedule. This gives a party the same view.
        case.keys |= {"schedule": "one-shot", "gradient_epsilon": "off", "wire": "lossless"}
    return case


def party_case(name: str, settings: PartySettings, table: Table, model: Path | None) -> Case:
    """Return the case of a party alone. Clusters of its own rows stand in for the labels."""
    from sklearn.cluster import KMeans

    rows = shuffled(len(table))[:SAMPLE_ROWS].numpy()
    table = table.take(rows[np.argsort(table.ids[rows])])
    subject = Subject(name, settings, table, torch.zeros(len(table)).long(), labelled=False)
    case = Case()
    _add(case, subject, model)
    inputs = subject.scorer.inputs.flatten(1)
    count = min(_STAND_IN_CLASSES, len(inputs.unique(dim=0)))
    subject.classes = _classes(KMeans(count, n_init=1, random_state=0).fit_predict(inputs.numpy()))
    frame = pd.DataFrame({"id": table.ids, "class": class_names(subject.classes)})
    case.keys = {"labels": frame, "target": "class", "rounds": DEFAULT_ROUNDS, **_SHARES}
    case.keys["device"] = settings.device
    case.keys["schedule"] = "one-shot" if subject.has_levels else "epoch"
    return case


def _add(case: Case, subject: Subject, model: Path | None) -> None:
    if len(subject) < _FEWEST_ROWS:
        raise InputError(
            f"{subject.table.name}: the audit has {len(subject)} of its rows, and needs "
            f"{_FEWEST_ROWS} to tell an attack from luck."
        )
    # Fails here, for this party alone, if its module or a hook cannot be built.
    subject.architecture()
    for hook in subject.settings.hooks:
        hook.build(PartyHook)
    case.subjects.append(subject)
    if model is not None:
        case.models[subject.name] = model


def _source(path: str | None) -> Path:
    if path is None:
        raise InputError("The data was passed in memory. Train from files to audit it.")
    return Path(path)


def _classes(values: np.ndarray) -> Tensor:
    """Number the classes from 0. A regression's are the halves of its first target."""
    if values.ndim == 2:
        first, median = values[:, 0], np.median(values[:, 0])
        values = first > median if median < first.max() else first == median
    return torch.from_numpy(np.unique_inverse(values)[1])


def _label_keys(
    labels: Labels, rows: np.ndarray, classes: Tensor, settings: StrategySettings
) -> dict[str, Any]:
    frame, reading = pd.DataFrame({"id": labels.ids[rows]}), dict[str, Any]()
    if labels.features is not None:
        frame, reading = as_frame(labels.features.take(rows), settings)
    kind, columns = labels.target.kind, labels.target.columns
    values = labels.values[rows].T if kind == "regression" else [class_names(classes)]
    frame = frame.assign(**dict(zip(columns, values, strict=True)))
    return reading | {"labels": frame, "target": columns, "task": kind, **_SHARES}


def _training_keys(settings: StrategySettings) -> dict[str, Any]:
    """Keep the hooks that act while the parties learn. Purifiers only cost time here."""

    def acts(hook: Hook) -> bool:
        points = ("teams", "on_embeddings", "on_gradients")
        return any(getattr(type(hook), point) is not getattr(Hook, point) for point in points)

    hooks = [hook for hook in build_hooks(settings) if acts(hook)]
    names = (*_TRAINING, "head") if settings.head_kind.has_points else _TRAINING
    return {key: getattr(settings, key) for key in names} | {"hooks": hooks}
