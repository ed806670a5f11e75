"""Reading the label holder's rows: the target, any split and weights, and its own features."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Floats, Rows
from flwr_vfl.data.ids import KEY_PART
from flwr_vfl.data.labels.split_column import find_undated, read_split_column
from flwr_vfl.data.labels.target import Target
from flwr_vfl.data.labels.target_checks import check_varies, class_notes, leak_notes, person_notes
from flwr_vfl.data.labels.targets import is_labelled, read_target
from flwr_vfl.data.labels.weights import read_weights
from flwr_vfl.data.names import Names, fold, listing, quote
from flwr_vfl.data.options import LabelOptions
from flwr_vfl.data.sources.arrays import id_sheet, split_pair
from flwr_vfl.data.sources.frames import to_arrow, to_column
from flwr_vfl.data.sources.limits import Limits
from flwr_vfl.data.sources.reading import is_dataset, is_pandas, read_table
from flwr_vfl.data.sources.sheet import build_table
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.parsing import Parser
from flwr_vfl.errors import InputError

__all__ = ["Labels", "Target", "check_matched", "read_labels"]


@dataclass(frozen=True, eq=False, repr=False)
class Labels:
    """The labelled rows, sorted by id so that their order says nothing about the target.

    `values` are class indices, int64 ``[n]``, or raw regression targets, float64 ``[n, t]``.
    `table` has the label holder's other columns, and so has `features` unless all are ignored.
    `unlabelled` counts the rows left out for lack of a label.

    The rest is None unless the options name a column for it: each row's `split` (`TRAIN`,
    `VALIDATION` or `TEST`) or else its `dates` in days since 1970 and which are `undated`, its
    `weights`, and its `groups` as text. A row without a group is one of its own. Rows of weight 0
    stay, because their absence would show parties their weight.
    """

    name: str
    ids: NDArray[np.object_]
    written_ids: NDArray[np.object_]
    target: Target
    values: NDArray[Any]
    split: NDArray[np.int8] | None
    features: Table | None
    table: Table
    unlabelled: int
    notes: list[str]
    weights: Floats | None = None
    dates: Floats | None = None
    groups: NDArray[np.object_] | None = None
    undated: cells.Mask | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def counted(self) -> cells.Mask:
        """Which rows have a weight above 0."""
        return np.ones(len(self), bool) if self.weights is None else self.weights > 0

    @property
    def real_dates(self) -> Floats | None:
        """The `dates`, with the first real one for those that are `undated`."""
        if self.dates is None or self.undated is None or self.undated.all():
            return self.dates
        return np.where(self.undated, self.dates[~self.undated].min(), self.dates)


def read_labels(source: object, options: LabelOptions, *, name: str = "the labels") -> Labels:
    """Read what `read_table` reads, or a Series, whose index has the ids."""
    is_path = isinstance(source, str | os.PathLike)
    if is_path or is_pandas(source, "DataFrame") or is_dataset(source):
        table = read_table(source, options, name=name)
        if table.array is not None:
            raise InputError(f"{table.name}: labels need named columns. Save them as CSV.")
        names = Names(table.columns, table.name)
        targets = [names.require(column, "target column") for column in options.target_columns]
    else:
        table = _bare_labels(source, options, name)
        names, targets = Names(table.columns, name), list(table.columns)
    rows = _labelled_rows(table, targets, options)
    unlabelled, used = len(table) - len(rows), set(targets)
    weights = split = dates = groups = undated = None
    if options.weight is not None:
        used.add(column := names.require(options.weight, "weight column"))
        weights = read_weights(table, column, rows)
    target, values = read_target(table, targets, rows, options)
    if weights is not None:
        check_varies(target, values[weights > 0], "rows with a weight above 0")
    if options.split_column is not None:
        used.add(column := names.require(options.split_column, "split column"))
        split, dates = read_split_column(table, column, rows)
        undated = None if dates is None else find_undated(table, column, rows, dates, options)
    parts = _id_parts(table, rows, options)
    if options.group in parts:
        groups = parts[options.group].to_numpy(zero_copy_only=False)
    elif options.group is not None:
        used.add(column := names.require(options.group, "group column"))
        text = pc.utf8_trim_whitespace(cells.as_text(table.columns[column].take(rows)))
        groups, alone = text.to_numpy(zero_copy_only=False), cells.is_missing(text)
        groups[alone] = " " + table.ids[rows[alone]]

    # A log's own columns are checked when it is summarised.
    for column in () if table.events else options.columns:
        if fold(column) not in map(fold, options.verbatim_columns) and names.find(column) is None:
            raise InputError(
                f"{table.name}: 'columns' names {quote(column)}, and there is no such column. If "
                f"it is a party's, set 'columns' among that party's keys. {names.hint(column)}"
            )
    others = {name: column for name, column in table.columns.items() if name not in used}
    own = replace(table, columns=others, notes=[]).take(rows)
    ignored = {names.find(name) or "" for name, kind in options.columns.items() if kind == "ignore"}
    notes = table.notes + leak_notes(own, target, values, ignored)
    if groups is None and split is None:
        notes += person_notes(own.columns | parts, target, values)
    features = own if table.events or set(others) - ignored else None
    read = target, values, split, features, own, unlabelled, notes
    return Labels(table.name, own.ids, own.written_ids, *read, weights, dates, groups, undated)


def check_matched(
    labels: Labels, held: Mapping[str, cells.Mask], is_training: cells.Mask | None = None
) -> list[str]:
    """Refuse a target that is constant on the rows that the parties hold, and return notes on it.

    `held` says for each party which of the labelled rows it holds.
    """
    target, values = labels.target, labels.values
    matched = np.logical_or.reduce(list(held.values())) & labels.counted
    check_varies(target, values[matched], "rows that match a party's ids")
    notes = class_notes(target, values[matched])
    if is_training is not None and target.classes:
        unseen = np.setdiff1d(values[matched], values[matched & is_training])
        if names := [target.classes[index] for index in unseen]:
            notes.append(
                f"Warning: no training row has the class {listing(names)}, so the model cannot "
                "learn it. Add rows of it, or place them with 'split_column'."
            )
    for party, rows in held.items():
        if target.classes and len(present := np.unique(values[rows])) == 1:
            notes.append(
                f"'{party}' holds only rows of the class {quote(target.classes[present[0]])}, so "
                "the model learns from its presence and not from its columns."
            )
    return notes


def _id_parts(table: Table, rows: Rows, options: LabelOptions) -> dict[str, cells.Text]:
    """Return the columns of an id that has several, such as a patient and a visit."""
    if len(options.id_columns) == 1:
        return {}
    parts = zip(*map(KEY_PART.findall, table.ids[rows]), strict=False)
    return dict(zip(options.id_columns, map(pa.array, parts), strict=False))


def _bare_labels(source: Any, options: LabelOptions, name: str) -> Table:
    """Return a table of just the targets, from a source without column names."""
    if is_pandas(source, "Series"):
        source = (source.index.to_frame().to_numpy(object), source.to_numpy())
    ids, array = split_pair(source, name)
    array = array[:, None] if array.ndim == 1 else array
    names = list(options.target_columns)
    if array.ndim == 2 and len(names) == 1 and array.shape[1] > 1:
        names = [f"{names[0]}[{position}]" for position in range(array.shape[1])]
    columns = [to_column(to_arrow(part), True) for part in array.T] if array.ndim == 2 else []
    if len(columns) != len(names) or any(column is None for column in columns):
        raise InputError(
            f"{name}: an array of shape {array.shape} does not fit {len(names)} target "
            "column(s). Give one label per row, or one number per row and target."
        )
    Limits(name, options).rows(len(array))
    sheet = id_sheet(ids, len(array), name)
    table = build_table(sheet, options.model_copy(update={"id": tuple(sheet.headers)}))
    table.columns = dict(zip(names, columns, strict=True))
    return table


def _labelled_rows(table: Table, targets: list[str], options: LabelOptions) -> Rows:
    """Return the rows that have every target, in the order of their ids."""
    labelled = np.ones(len(table), bool)
    for name in targets:
        parser, coded = Parser("number", table.decimal), np.zeros(len(table), bool)
        if codes := parser.placeholders(options, name, table.name):
            coded = np.isin(parser.parse(table, name), codes)
        labelled &= is_labelled(table, name) & ~coded
        left = table.columns[name].take(np.flatnonzero(labelled))
        if coded.any() and len(cells.distinct(left)[0]) < 2:
            raise InputError(
                f"{table.name}: without its placeholders, '{name}' has at most one value. If they "
                "are meant for other columns, list them by column under 'placeholders'."
            )
        if not labelled.any():
            raise InputError(
                f"{table.name}: no row has a label in '{name}'. Fill it, or name another target."
            )
    if not labelled.all():
        table.note(
            f"{(~labelled).sum():,} of {len(table):,} rows have no label and are left out, the "
            f"first on {table.place(int(labelled.argmin()))}."
        )
    order: Rows = pc.sort_indices(pa.array(table.ids, pa.large_string())).to_numpy().astype(np.intp)
    return order[labelled[order]]
