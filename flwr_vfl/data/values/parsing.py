"""Turning a column into numbers the way that was chosen at training, and reporting bad cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Column, Floats, Rows
from flwr_vfl.data.names import fold, quote
from flwr_vfl.data.options import DateOrder, DecimalMark, ReadOptions
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.conventions import Conventions
from flwr_vfl.data.values.dates import STARTS_WITH_DAY_OR_MONTH, read_dates, read_times
from flwr_vfl.data.values.numbers import Readings, read_numbers
from flwr_vfl.errors import InputError

NOUNS = {"number": "a number", "boolean": "true or false", "date": "a date", "time": "a time"}


@dataclass(frozen=True)
class Parser:
    """How one column's cells become numbers: dates and times are days, a boolean 0 or 1.

    `decimal` and `order` settle a cell that could be read in two ways, if training showed how.
    """

    kind: str
    decimal: DecimalMark | None = None
    order: DateOrder | None = None

    @classmethod
    def fit(cls, kind: str, file: Conventions, name: str, order: DateOrder | None = None) -> Self:
        """Return the parser for the column `name`, with the decimal mark or order that it shows."""
        if kind == "date":
            return cls(kind, order=order or file.table.date_order or file.date_order(name))
        return cls(kind, file.decimal(name) if kind == "number" else None)

    def parse(self, table: Table, name: str, rows: Rows | None = None) -> Floats:
        """Return the values of the column `name` in `rows`, with NaN where there is none."""
        column = table.columns[name] if rows is None else table.columns[name].take(rows)
        rows = np.arange(len(table)) if rows is None else rows
        if self.kind == "date":
            return self._dates(table, name, rows, column)
        if self.kind == "time":
            words, codes = cells.distinct(column)
            return read_times(words.to_pylist())[codes]
        if isinstance(column, np.ndarray):
            return column
        if self.kind == "boolean":
            words, codes = cells.distinct(column)
            truth = [cells.BOOLEANS.get(key, np.nan) for key in cells.category_keys(words)]
            # A column that held only 0 and 1 at training may hold other numbers later.
            numbers = read_numbers(words).values(".")
            return np.where(np.isnan(truth), numbers, truth)[codes]
        readings = read_numbers(column)
        return readings.values(self._mark(table, name, rows, readings))

    def placeholders(self, options: ReadOptions, name: str, source: str) -> list[float]:
        """Return those of the codes declared for the column `name` that it could hold."""
        declared = options.placeholders
        if isinstance(declared, dict):
            declared = {fold(column): own for column, own in declared.items()}.get(fold(name), ())
        if not declared:
            return []
        numbers = read_numbers(pa.array(declared)).values(".")
        days = read_dates(list(declared), self.order or "dmy")
        if (unread := np.isnan(np.fmax(numbers, days))).any():
            raise InputError(
                f"{source}: the placeholder {quote(declared[unread.argmax()])} is neither a number "
                "nor a date. Remove it: words among numbers have no quantity anyway."
            )
        codes = days if self.kind == "date" else numbers
        return list(np.unique(codes[~np.isnan(codes)]).tolist())

    def strays(
        self, table: Table, name: str, values: Floats, rows: Rows, known: Sequence[str] = ()
    ) -> str:
        """Describe the `rows` without a value that are neither missing nor `known`, if any."""
        gaps = rows[np.isnan(values)]
        stray = gaps[cells.look_up(table.columns[name].take(gaps), ("", *known)) < 0]
        if not len(stray):
            return ""
        first = stray[table.lines[stray].argmin()]
        more = f", nor are {len(stray) - 1:,} more cells" if len(stray) > 1 else ""
        return f"{table.cell(name, first)} is not {NOUNS[self.kind]}{more}"

    def _mark(self, table: Table, name: str, rows: Rows, readings: Readings) -> DecimalMark:
        """Return the decimal mark to use, unless the file contradicts it where it matters."""
        if not readings.ambiguous.any():
            return "."
        file = Conventions(table, rows)
        shown = readings.evidence or table.decimal or file.shared_decimal
        mark = table.decimal or self.decimal
        if mark is None:
            mark = "." if shown else file.usual_decimal(name, readings) or "."
        if shown in (None, mark):
            return mark
        row = int(rows[readings.ambiguous.argmax()])
        raise InputError(
            f"{table.name}: {table.cell(name, row)} could be misread: the decimal mark should be "
            f"'{mark}', but other cells use '{shown}'. Write the numbers as in the training file, "
            f'or set decimal = "{shown}".',
            key="decimal",
        )

    def _dates(self, table: Table, name: str, rows: Rows, column: Column) -> Floats:
        text, codes = cells.distinct(column)
        words = text.to_pylist()
        order = table.date_order or self.order or Conventions(table, rows).date_order(name)
        days = read_dates(words, order or "dmy")
        # A spreadsheet that has lost a column's format shows days counted from 30 December 1899.
        serial = np.flatnonzero(cells.matches(text, r"^[1-6]\d{4}(\.\d+)?$"))
        days[serial] = [float(words[index]) - 25569 for index in serial]
        doubtful = np.flatnonzero(cells.matches(text, STARTS_WITH_DAY_OR_MONTH))
        other = days.copy()
        swapped: DateOrder = "dmy" if order == "mdy" else "mdy"
        other[doubtful] = read_dates([words[index] for index in doubtful], swapped)
        differs = (days < other) | (days > other)
        contradicted = np.isnan(other).sum() < np.isnan(days).sum()
        if differs.any() and (order is None or contradicted):
            raise InputError(
                f"{table.name}: {table.cell(name, rows[differs[codes].argmax()])} could have the "
                'day or the month first. Write dates as 2024-01-31, or set date_order = "dmy" or '
                f'"mdy" to match the file. If these are not dates, set columns = {{ "{name}" = '
                '"category" }.',
                key="date_order",
            )
        return np.where(np.isnan(days), other, days)[codes]
