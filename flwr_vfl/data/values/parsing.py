"""Turning a column into numbers the way that was chosen at training, and reporting bad cells."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Column, Floats, Rows
from flwr_vfl.data.names import quote
from flwr_vfl.data.options import DateOrder, DecimalMark
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.conventions import Conventions
from flwr_vfl.data.values.dates import STARTS_WITH_DAY_OR_MONTH, read_dates
from flwr_vfl.data.values.numbers import Readings, read_numbers
from flwr_vfl.errors import InputError

_NOUNS = {"number": "a number", "boolean": "true or false", "date": "a date"}


@dataclass(frozen=True)
class Parser:
    """How one column's cells become numbers: a date is days since 1970, a boolean 0 or 1.

    Attributes
    ----------
    decimal, order
        How to read a cell that could be read in two ways. None if training showed no way.
    """

    kind: Literal["number", "boolean", "date"]
    decimal: DecimalMark | None = None
    order: DateOrder | None = None

    def parse(self, table: Table, name: str, rows: Rows | None = None) -> Floats:
        """Return the values of the column `name` in `rows`, with NaN where there is none."""
        column = table.columns[name] if rows is None else cells.take(table.columns[name], rows)
        rows = np.arange(len(table)) if rows is None else rows
        if self.kind == "date":
            return self._dates(table, name, rows, column)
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

    def strays(self, table: Table, name: str, values: Floats, rows: Rows | None = None) -> str:
        """Describe the cells that failed to parse and are not missing, or return ``""``."""
        gaps = np.flatnonzero(np.isnan(values))
        gaps = gaps if rows is None else np.sort(rows[gaps])
        text = cells.as_text(cells.take(table.columns[name], gaps))
        stray = np.flatnonzero(~cells.is_missing(text))
        if not len(stray):
            return ""
        first = stray[table.lines[gaps[stray]].argmin()]
        more = f", nor are {len(stray) - 1:,} more cells" if len(stray) > 1 else ""
        return (
            f"{quote(text[first].as_py())} in column '{name}' on {table.place(gaps[first])} "
            f"is not {_NOUNS[self.kind]}{more}"
        )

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
            f"{table.name}: {quote(table.columns[name][row].as_py())} in column '{name}' on "
            f"{table.place(row)} could be misread: the decimal mark should be '{mark}', but other "
            f"cells use '{shown}'. Write the numbers as in the training file, or set "
            f'decimal = "{shown}".',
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
            position = int(differs[codes].argmax())
            raise InputError(
                f"{table.name}: {quote(words[codes[position]])} in column '{name}' on "
                f"{table.place(int(rows[position]))} could have the day or the month first. Write "
                'dates as 2024-01-31, or set date_order = "dmy" or "mdy" to match the file. '
                f'If these are not dates, set columns = {{ "{name}" = "category" }}.',
                key="date_order",
            )
        return np.where(np.isnan(days), other, days)[codes]
