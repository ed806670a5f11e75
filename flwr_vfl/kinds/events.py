"""Reading an event log: any number of rows for an id, of which those before a cut-off count."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Floats, Rows
from flwr_vfl.data.ids import normalize_id
from flwr_vfl.data.names import Names, fold, quote
from flwr_vfl.data.options import LabelOptions, ReadOptions
from flwr_vfl.data.sources.sheet import Sheet, spell_ids, split_key
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.conventions import Conventions
from flwr_vfl.data.values.dates import read_dates
from flwr_vfl.data.values.parsing import Parser
from flwr_vfl.errors import InputError

_BLOCK = 500_000
_SECOND = 1 / 86400


@dataclass(frozen=True)
class Events:
    """The events of a table's rows. Those of row ``i`` are ``order[starts[i] : stops[i]]``.

    Those are positions in `log`, which has a row for each event and no ids, and in `ages`, the days
    before the cut-off. `time` names the column of the times. Unless it `has_until`, the cut-off is
    just after the latest event.
    """

    log: Table
    time: str
    ages: Floats
    has_until: bool
    order: Rows
    starts: Rows
    stops: Rows

    def take(self, rows: Rows) -> Self:
        """Return the events of `rows`. The log is shared."""
        return replace(self, starts=self.starts[rows], stops=self.stops[rows])

    def positions(self) -> tuple[Rows, Rows]:
        """Return each event's row, which rises, and its position in `log`."""
        counts = self.stops - self.starts
        owners = np.repeat(np.arange(len(counts)), counts)
        shift = self.starts - (np.cumsum(counts) - counts)
        return owners, self.order[np.arange(len(owners)) + shift[owners]]

    def contents(self) -> list[cells.Column]:
        """Return each event's row, its age and its cells."""
        owners, positions = self.positions()
        return [owners, self.ages[positions], *self.log.take(positions).columns.values()]

    def blocks(self) -> Iterator[Rows]:
        """Yield the rows in runs that have about `_BLOCK` events."""
        block = np.cumsum(self.stops - self.starts) // _BLOCK
        yield from np.split(np.arange(len(block)), 1 + np.flatnonzero(np.diff(block)))

    def sample(self, most: int) -> Rows:
        """Return the positions of at `most` so many events, spread evenly over the rows."""
        ends = np.cumsum(self.stops - self.starts)
        total = int(ends[-1]) if len(ends) else 0
        # Not every n-th, which could fall in step with a log of equally many events for each id.
        chosen = np.sort(np.random.default_rng(0).choice(total, min(most, total), replace=False))
        owners = np.searchsorted(ends, chosen, side="right")
        return self.order.take((self.stops[owners] - ends[owners] + chosen).astype(np.intp))


def read_log(sheet: Sheet, options: ReadOptions) -> Table:
    """Return a table with a row for each id that has an event before `until`.

    In the label holder's file every id has a row, and the target and its like are plain columns.
    """
    key, columns = split_key(sheet, options)
    # A party's `Dataset` has chosen its entry already, and the label holder names its data set.
    if isinstance(until := options.until, dict):
        until = until.get(getattr(options, "dataset", "train"))
    names = Names(columns, sheet.name)
    if isinstance(options, LabelOptions) and names.find(str(options.time)) is None:
        raise InputError(
            f"{sheet.name}: 'time' names {quote(str(options.time))}, and there is no such column. "
            f"If it is a party's, set parties.NAME.time instead. {names.hint(str(options.time))}"
        )
    time = names.require(str(options.time), "column of times")
    no_ids = np.broadcast_to(np.array("", object), len(sheet.lines))
    log = Table(sheet.name, no_ids, no_ids, sheet.lines, sheet.unit, columns, notes=sheet.notes)
    log.separator, log.decimal, log.date_order = (
        sheet.separator,
        options.decimal,
        options.date_order,
    )
    days = _days(log, time)
    cut_off = _after_latest(days) if until is None else _cut_off(until, log)
    del columns[time]
    wanted = set(map(fold, options.verbatim_columns))
    roles = {name: columns.pop(name) for name in list(columns) if fold(name) in wanted}
    # Half a millisecond, because two spellings of one moment may differ in a float's last digit.
    counts = days < cut_off - _SECOND / 2000
    if not counts.any():
        raise InputError(
            f"{sheet.name}: no event is before until = {quote(str(until))}. Set a later one.",
            key="until",
        )
    kept = np.flatnonzero(counts | bool(roles))
    table, owners = _owners(sheet, key, kept, options)
    table.columns = {
        name: _one_each(table, name, c.take(kept), owners) for name, c in roles.items()
    }
    owners, kept = owners[counts[kept]], kept[counts[kept]]
    stops = np.cumsum(sizes := np.bincount(owners, minlength=len(table)))
    order = kept[np.argsort(owners, kind="stable")]
    ages = cut_off - days
    table.events = Events(log, time, ages, until is not None, order, stops - sizes, stops)
    return table


def _days(log: Table, name: str) -> Floats:
    """Return the times as days since 1970, or NaN. Refuse them if more than a few are no time."""
    column, days = log.columns[name], np.empty(len(log))
    sample = np.arange(0, len(log), 1 + len(log) // 100_000)
    parser = Parser.fit("date", Conventions(log, sample), name)
    for start in range(0, len(log), _BLOCK):
        rows = np.arange(start, min(start + _BLOCK, len(log)))
        quick = _machine_times(column[start : start + _BLOCK])
        days[rows] = parser.parse(log, name, rows) if quick is None else quick
    if len(unread := np.flatnonzero(np.isnan(days))):
        found = f"{log.cell(name, unread[0])} is not a date"
        found += f", nor are {len(unread) - 1:,} more cells" if len(unread) > 1 else ""
        if len(unread) > len(log) / 10:
            fix = "Write times as 2025-01-31 or 2025-01-31 14:05, or name another column in 'time'."
            raise InputError(f"{log.name}: {found}. {fix}", key="time")
        log.note(f"{found}. Events without a time are left out.")
    return days


def _machine_times(column: cells.Column) -> Floats | None:
    """Read Unix times or ISO 8601 as days, far quicker than `Parser`. Return None for others."""
    if isinstance(column, np.ndarray):
        if not (column > 1e8).any():
            return None
        # In seconds, or thousandths, millionths or billionths of one, from 1985 to 2128. A wider
        # range would take 202501311405 for a day in 1976, which is before any cut-off.
        size = np.where(column > 1e8, column, np.nan)
        seconds = size / 1000 ** ((np.log10(size) - 8) // 3)
        return np.where((seconds > 5e8) & (seconds < 5e9), seconds / 86400, np.nan)
    for zone in (None, "UTC"):
        try:
            moments = pc.cast(column, pa.timestamp("us", zone)).cast(pa.int64())
            return np.asarray(moments.to_numpy() / 1e6 / 86400)
        except pa.ArrowInvalid:
            continue
    return None


def _after_latest(days: Floats) -> float:
    """Return the end of the latest day in a log of dates, or else of the latest second."""
    known = days[~np.isnan(days)]
    return float(known.max()) + (_SECOND if (known % 1).any() else 1)


def _cut_off(until: str, log: Table) -> float:
    readings = {read_dates([until], order)[0] for order in ("dmy", "mdy")}
    if len(known := [day for day in readings if not np.isnan(day)]) != 1:
        raise InputError(
            f"{log.name}: until = {quote(until)} is not a date, or could be two. Write it as "
            "2025-01-31 or 2025-01-31T14:05:00+01:00.",
            key="until",
        )
    return float(known[0])


def _owners(
    sheet: Sheet, key: list[cells.Column], rows: Rows, options: ReadOptions
) -> tuple[Table, Rows]:
    """Return a table of the ids that `rows` have, sorted, and each of those rows' place in it."""
    codes = np.zeros(len(rows), np.int64)
    for column in key:
        words, own = cells.distinct(column)
        codes = pa.array(codes * len(words) + own[rows]).dictionary_encode().indices.to_numpy()
        codes = codes.astype(np.int64)
    first = np.zeros(codes.max() + 1, np.int64)
    first[codes[::-1]] = rows[::-1]
    written = spell_ids(replace(sheet, lines=sheet.lines[first]), [c.take(first) for c in key])
    spelt = pa.array(list(map(normalize_id, written)) if options.normalize_ids else written)
    merged = pc.rank(spelt, tiebreaker="dense").to_numpy().astype(np.int64) - 1
    chosen = np.unique(merged, return_index=True)[1]
    ids = spelt.take(chosen).to_numpy(zero_copy_only=False)
    written_ids = np.array(written, object)[chosen] if options.normalize_ids else ids
    table = Table(sheet.name, ids, written_ids, sheet.lines[first[chosen]], sheet.unit)
    table.notes, table.guessed_encoding = sheet.notes, sheet.guessed_encoding
    table.decimal, table.date_order = options.decimal, options.date_order
    return table, merged[codes]


def _one_each(table: Table, name: str, column: cells.Column, owners: Rows) -> cells.Column:
    """Return each id's one value of a column such as the target. Blank cells say nothing."""
    words, codes = cells.distinct(column)
    filled = np.flatnonzero(~cells.is_missing(words, ("",))[codes])
    chosen = np.zeros(len(table), np.int64)
    chosen[owners] = np.arange(len(owners))
    chosen[owners[filled]] = filled
    if len(differs := filled[codes[filled] != codes[chosen[owners[filled]]]]):
        raise InputError(
            f"{table.name}: the id {quote(table.written_ids[owners[differs[0]]])} has more than "
            f"one value in the column '{name}'. Give all of an id's events the same one."
        )
    return column.take(chosen)
