"""Read files as a training would, and report what was found."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from flwr_vfl.clients.config import load_party
from flwr_vfl.clients.settings import PartySettings
from flwr_vfl.data.features.preprocessing import NoFeaturesError, Preprocessor
from flwr_vfl.data.labels.reading import Labels, check_matched, read_labels
from flwr_vfl.data.labels.target_checks import class_notes
from flwr_vfl.data.mismatches import explain_mismatch
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.data.table import Table
from flwr_vfl.deployment.label_holder import LabelHolderFile, prediction_keys
from flwr_vfl.errors import InputError
from flwr_vfl.model_settings import StrategySettings
from flwr_vfl.settings import beside, read_toml
from flwr_vfl.simulation.job import Job, leak_note
from flwr_vfl.simulation.parties import about_party, read_party
from flwr_vfl.strategies.setup import few_rows_note

_CLASSES_SHOWN = 10


@dataclass
class Finding:
    """What one file holds. `columns` has each column's name, kind and note."""

    headline: str
    columns: list[tuple[str, str, str]]
    notes: list[str]


def is_deployed(path: Path) -> bool:
    """Whether `path` is one side's config in a deployment, rather than a job."""
    return "store" in read_toml(path)


def check_labels(file: Path, keys: Mapping[str, Any]) -> Iterator[Finding]:
    """Yield what the label holder would read from its file, with these settings."""
    settings = StrategySettings.parse(keys, "the command line")
    yield _describe_labels(read_labels(file, settings), settings)


def check_files(files: Iterable[Path], keys: Mapping[str, Any]) -> Iterator[Finding]:
    """Yield what a party would read from each file, with these settings."""
    settings = PartySettings.parse(keys, "the command line")
    for file in files:
        yield _describe(read_table(file, settings), settings)


def check_deployed(path: Path) -> Iterator[Finding]:
    """Yield what a deployed party, or label holder, would read from each of its data sets."""
    if "labels" in (keys := read_toml(path)):
        holder = LabelHolderFile.parse(keys, str(path))
        prediction_keys(holder, path)
        for file in holder.label_files.values():
            yield _describe_labels(read_labels(beside(path, file), holder), holder)
        for file in holder.rows.values():
            yield _describe_new_rows(read_table(beside(path, file), holder), holder)
    else:
        node = load_party(path)
        for name in node.party.datasets:
            describe = _describe if name == "train" else _describe_new_rows
            yield describe(node.dataset(name).table, node.party)


def check_job(job: Job) -> Iterator[Finding]:
    """Yield what the label holder and each party would read, and how their ids match."""
    labels = read_labels(job.labels, job)
    yield (own := _describe_labels(labels, job))
    held = {}
    for name in job.names:
        try:
            table = read_party(job, name)
            yield _describe_party(name, table, job, labels)
        except InputError as error:
            raise InputError(about_party(name, str(error), error.key)) from None
        held[name] = pd.Index(labels.ids).isin(table.ids)
    if notes := [note for note in check_matched(labels, held) if note not in own.notes]:
        yield Finding("The rows that match", [], notes)


def _describe_party(name: str, table: Table, job: Job, labels: Labels) -> Finding:
    matched = np.flatnonzero(pd.Index(table.ids).isin(labels.ids))
    why = explain_mismatch(labels.table, table)
    if not len(matched):
        advice = why or "Check that both use the same id column."
        raise InputError(f"{table.name} has no id in common with {labels.name}. {advice}")
    finding = _describe(table.take(matched), job.parties[name])
    dropped = len(table) - len(matched)
    finding.headline = f"{name}: {finding.headline} that match a label; {dropped:,} rows dropped"
    few = few_rows_note(name, len(matched), len(labels.ids))
    finding.notes += filter(None, [why, few, leak_note(job, name)])
    return finding


def _describe(table: Table, options: ReadOptions) -> Finding:
    preprocessor = Preprocessor.fit(table, np.arange(len(table)), options)
    shape = " x ".join(map(str, preprocessor.shape))
    headline = f"{table.name}: {shape} inputs from each of {len(table):,} rows"
    notes = list(dict.fromkeys([*table.notes, *preprocessor.notes]))
    return Finding(headline, preprocessor.describe(), notes)


def _describe_new_rows(table: Table, options: ReadOptions) -> Finding:
    """Rows to score may be too few to learn from, or ids alone. Their log needs no cut-off."""
    table = replace(table, events=table.events and replace(table.events, has_until=True))
    try:
        return _describe(table, options)
    except NoFeaturesError:
        return Finding(f"{table.name}: {len(table):,} rows, which could not train a model", [], [])


def _describe_labels(labels: Labels, options: ReadOptions) -> Finding:
    target = labels.target
    columns = [(name, f"{target.kind} target", "") for name in target.columns]
    if target.classes:
        counts = zip(target.classes, np.bincount(labels.values), strict=True)
        listed = [f"{name} ({count:,})" for name, count in counts]
        note = ", ".join(listed[:_CLASSES_SHOWN] + ["..."] * (len(listed) > _CLASSES_SHOWN))
        note += f"; positive: {target.classes[1]}" if target.kind == "binary" else ""
        columns = [(*columns[0][:2], note)]
    notes = labels.notes + class_notes(target, labels.values)
    finding = Finding(f"{labels.name}: {len(labels.ids):,} labelled rows", columns, notes)
    if labels.features is not None:
        try:
            own = _describe(labels.features, options)
        except NoFeaturesError:
            own = Finding("", [], ["None of its other columns is a usable feature."])
        finding.columns, finding.notes = columns + own.columns, notes + own.notes
    return finding
