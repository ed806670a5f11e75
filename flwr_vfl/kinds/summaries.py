"""An event log as ordinary columns: each id's recency, counts, sums and mix of categories.

A column is named ``SOURCE COLUMN: STATISTIC, WINDOW``. No statistic looks further back than the
training's log did, so that a longer log later does not inflate it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Floats, Rows
from flwr_vfl.data.features.categories import commonest
from flwr_vfl.data.features.inference import decide
from flwr_vfl.data.features.quantities import QuantityEncoder
from flwr_vfl.data.names import Names, looks_like_id
from flwr_vfl.data.options import ColumnKind, ReadOptions
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.conventions import Conventions
from flwr_vfl.data.values.units import without_units
from flwr_vfl.errors import InputError
from flwr_vfl.kinds.events import Events
from flwr_vfl.kinds.vectors import vector_kind

# In days. A log gets the longest `_WINDOWS` of these that it outlasts, and one for all of it.
_LADDER, _WINDOWS = (1 / 24, 1.0, 7.0, 30.0, 90.0, 365.0), 4
_SAMPLE = 100_000
_MOST_CATEGORIES = 24
# Numbers with no more values than this may be codes, so they get both readings.
_FEW_NUMBERS = 12
_LATEST_TEXTS = 20
_Columns = Iterator[tuple[str, cells.Column]]


@dataclass(frozen=True)
class Field:
    """What is read from one column of a log: its `numbers`, its `categories`, or its text."""

    name: str
    numbers: QuantityEncoder | None = None
    categories: tuple[str, ...] = ()
    is_text: bool = False


@dataclass(frozen=True)
class Summary:
    """The `windows`, in days and rising, and the `fields` of the log whose times are in `time`."""

    time: str
    windows: tuple[float, ...]
    fields: tuple[Field, ...]
    description: tuple[tuple[str, str, str], ...]

    @classmethod
    def fit(
        cls, table: Table, rows: Rows, kinds: dict[str, ColumnKind], options: ReadOptions
    ) -> Self:
        """Fit to the events of the training `rows`. Notes go to the table."""
        events = _events_of(table, "").take(rows)
        if not events.has_until:
            raise InputError(
                f"{table.name}: training on an event log needs a cut-off, because events after "
                "the moment that the labels are about give the answer away. Set 'until' to that "
                'moment, as in until = "2025-06-01".',
                key="until",
            )
        ages = (events.ages[events.take(run).positions()[1]] for run in events.blocks())
        span = math.ceil(max(own.max(initial=_LADDER[0]) for own in ages) * 24 - 1e-6) / 24
        span = math.ceil(span) if span > 1 else span
        windows = (*[days for days in _LADDER if days < span / 1.5][-_WINDOWS:], span)
        log = events.log.take(events.sample(_SAMPLE))
        count = int((events.stops - events.starts).sum())
        remark = f"{count:,} events; windows: {', '.join(map(_window, windows))}"
        fields, description = [], [(events.time, "event time", remark)]
        for name in log.columns if count else ():
            field, kind, remark, warning = _field(log, name, kinds.get(name), options)
            fields += [field] if field else []
            description.append((name, kind, remark))
            if warning:
                table.note(warning)
        return cls(events.time, windows, tuple(fields), tuple(description))

    def plain(self, table: Table) -> Table:
        """Return a table with one column for each statistic."""
        events = _events_of(table, self.time)
        log, parts = self._log(events), dict[str, list[Any]]()
        for rows in events.blocks():
            for name, column in self._summarise(events.take(rows), log):
                parts.setdefault(name, []).append(column)
        columns = {}
        for name in list(parts):
            own = parts.pop(name)
            columns[name] = (
                np.concatenate if isinstance(own[0], np.ndarray) else pa.concat_arrays
            )(own)
        return replace(table, columns=columns, events=None)

    def options(self, plain: Table) -> ReadOptions:
        """Return how to read the columns of `plain`. Counts are no codes, so get few identities."""
        kinds = {
            n: "number" if isinstance(c, np.ndarray) else "text" for n, c in plain.columns.items()
        }
        return plain.options.model_copy(
            update={"columns": kinds, "placeholders": (), "max_categories": 4}
        )

    def describe(self, plain: list[tuple[str, str, str]]) -> list[tuple[str, str, str]]:
        """Return the log's own columns, and then the statistics of `plain` that vary."""
        return [*self.description, *(line for line in plain if line[1] != "ignore")]

    def check(self, table: Table) -> None:
        """Report a column whose numbers have changed their unit, and a log that is too short."""
        events = _events_of(table, self.time)
        log = self._log(events).take(positions := events.sample(_SAMPLE))
        log.notes = table.notes
        for field in self.fields:
            if field.numbers is not None:
                field.numbers.check(log, field.name)
        oldest = events.ages[positions].max(initial=0)
        if len(positions) >= 1000 and oldest < self.windows[-1] / 2:
            table.note(
                f"The events go back {oldest:,.0f} days, and those of training "
                f"{self.windows[-1]:,.0f}. If earlier ones were cut off, the sums are too low."
            )

    def _log(self, events: Events) -> Table:
        """Return the log with just the fields' columns, under the names of training."""
        log, names = events.log, Names(events.log.columns, events.log.name)
        found = {f.name: log.columns[names.require(f.name, "column")] for f in self.fields}
        return replace(log, columns=found)

    def _summarise(self, events: Events, log: Table) -> _Columns:
        size, span = len(events.starts), self.windows[-1]
        owners, positions = events.positions()
        # Rounded, so that an event on a window's edge is inside whatever the cut-off's digits.
        ages = events.ages[positions].round(8)
        for word, reduce in (("latest", np.fmin), ("first", np.fmax)):
            since = _extreme(reduce, owners, ages, size)
            yield f"{self.time}: days since the {word} event", np.minimum(since, span)
        inside = ages <= round(span, 8)
        block = _Block(owners[inside], ages[inside], size, self.windows)
        for days in self.windows:
            yield f"{self.time}: events, {_window(days)}", block.total(block.ages > -1, days)
        log = log.take(positions[inside])
        for field in self.fields:
            if (encoder := field.numbers) is not None:
                bare = without_units(log, field.name, encoder.units)[0]
                values = encoder.parser.parse(bare, field.name)
                is_code = np.isin(values, (*encoder.placeholders, *encoder.blanks))
                yield from block.numbers(field.name, np.where(is_code, np.nan, values))
            if field.categories:
                yield from block.mix(field.name, log.columns[field.name], field.categories)
            if field.is_text:
                yield block.texts(field.name, log.columns[field.name])


@dataclass(frozen=True)
class _Block:
    """The events of `size` ids within the longest window: each one's id, which rises, and age."""

    owners: Rows
    ages: Floats
    size: int
    windows: tuple[float, ...]

    def total(self, values: Any, days: float = np.inf) -> Floats:
        weights = np.where(self.ages <= round(days, 8), values, 0)
        return np.bincount(self.owners, weights, self.size).astype(np.float64)

    def mean(self, values: Floats) -> Floats:
        count = self.total(~np.isnan(values))
        return self.total(np.nan_to_num(values)) / np.where(count > 0, count, np.nan)

    def numbers(self, name: str, values: Floats) -> _Columns:
        values = np.where(np.abs(values) < 1e150, values, np.nan)
        for days in self.windows:
            yield f"{name}: sum, {_window(days)}", self.total(np.nan_to_num(values), days)
        whole = _window(self.windows[-1])
        yield f"{name}: mean, {whole}", self.mean(values)
        yield f"{name}: largest, {whole}", _extreme(np.fmax, self.owners, values, self.size)
        ages = np.where(np.isnan(values), np.nan, self.ages)
        is_latest = ages == _extreme(np.fmin, self.owners, ages, self.size)[self.owners]
        yield f"{name}: latest", self.mean(np.where(is_latest, values, np.nan))

    def mix(self, name: str, column: cells.Column, categories: tuple[str, ...]) -> _Columns:
        words, codes = cells.distinct(column)
        keys = pa.array(cells.category_keys(words), pa.large_string()).dictionary_encode()
        codes, slots = keys.indices.to_numpy()[codes], keys.dictionary.to_pylist()
        pairs = pa.array(self.owners * max(len(slots), 1) + codes).unique().to_numpy()
        distinct = np.bincount(pairs // max(len(slots), 1), minlength=self.size)
        whole, recent = self.windows[-1], self.windows[(len(self.windows) - 1) // 2]
        yield f"{name}: different values, {_window(whole)}", distinct.astype(np.float64)
        count = np.maximum(self.total(np.ones(len(codes))), 1)
        for category in categories:
            is_it = codes == (slots.index(category) if category in slots else -1)
            yield f"{name}: share of '{category}', {_window(whole)}", self.total(is_it) / count
            yield f"{name}: count of '{category}', {_window(recent)}", self.total(is_it, recent)

    def texts(self, name: str, column: cells.Column) -> tuple[str, cells.Column]:
        text = cells.as_text(column).cast(pa.large_string())
        filled = np.flatnonzero(~cells.is_missing(text))
        filled = filled[np.lexsort((self.ages[filled], self.owners[filled]))]
        owners = self.owners[filled]
        filled = filled[np.arange(len(owners)) - np.searchsorted(owners, owners) < _LATEST_TEXTS]
        offsets = np.searchsorted(self.owners[filled], np.arange(self.size + 1))
        lists = pa.LargeListArray.from_arrays(offsets, text.take(filled))
        joined = pc.binary_join(lists, pa.scalar(" ", pa.large_string()))
        return f"{name}: text, {_window(self.windows[-1])}", joined


def _field(
    log: Table, name: str, kind: ColumnKind | None, options: ReadOptions
) -> tuple[Field | None, str, str, str]:
    """Return how to read a column, if at all, its kind, a remark for a listing, and a warning."""
    column = log.columns[name]
    found = kind or vector_kind(name, column)
    if found == "text":
        return Field(name, is_text=True), "text", f"the latest {_LATEST_TEXTS}, joined", ""
    encoder, remark, warning = (None, "", "")
    if found != "image":
        file = Conventions(log, np.arange(len(log)))
        encoder, remark, warning = decide(file, name, kind, options)
        if encoder is None:
            return None, "ignore", remark, warning
    if encoder is None or encoder.kind in ("date", "time"):
        why = "a log's further dates may lie past the cut-off" if encoder else "it holds images"
        return None, "ignore", why, f"Column '{name}' is left out: {why}."
    counts = cells.count_keys(column)
    del counts[""]
    categories = tuple(commonest(counts, 1, _MOST_CATEGORIES))
    if not isinstance(encoder, QuantityEncoder) or (kind is None and looks_like_id(name)):
        return Field(name, None, categories), "category", f"the mix of {len(categories)}", ""
    is_code = kind is None and encoder.kind == "number" and len(counts) <= _FEW_NUMBERS
    return Field(name, encoder, categories if is_code else ()), encoder.kind, remark, warning


def _events_of(table: Table, time: str) -> Events:
    if table.events is None:
        raise InputError(
            f'{table.name}: the model was trained on an event log. Give one, with time = "{time}".',
            key="time",
        )
    return table.events


def _extreme(reduce: np.ufunc, owners: Rows, values: Floats, size: int) -> Floats:
    """Return each id's least or greatest value, or NaN if it has none."""
    out, starts = np.full(size, np.nan), np.flatnonzero(np.diff(owners, prepend=-1))
    out[owners[starts]] = reduce.reduceat(values, starts)
    return out


def _window(days: float) -> str:
    count, unit = (round(days), "day") if days >= 1 else (round(days * 24), "hour")
    return f"last {unit}" if count == 1 else f"last {count} {unit}s"
