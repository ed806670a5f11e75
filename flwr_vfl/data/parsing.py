"""Turning a column into numbers the way that was chosen at training, and naming stray cells."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Column, Floats, Rows
from flwr_vfl.data.dates import read_dates
from flwr_vfl.data.names import quote
from flwr_vfl.data.numbers import Readings, read_numbers
from flwr_vfl.data.options import DateOrder, DecimalMark
from flwr_vfl.data.table import Table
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
        self._check_mark(table, name, rows, readings)
        return readings.values(self.decimal or ".")

    def strays(self, table: Table, name: str, values: Floats, rows: Rows | None = None) -> str:
        """Name the cells that are neither `values` nor missing, or return ``""``."""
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

    def _check_mark(self, table: Table, name: str, rows: Rows, readings: Readings) -> None:
        if readings.evidence in (None, self.decimal or ".") or not readings.ambiguous.any():
            return
        row = int(rows[readings.ambiguous.argmax()])
        raise InputError(
            f"{table.name}: column '{name}' is read with the decimal mark "
            f"'{self.decimal or '.'}', but here its cells use '{readings.evidence}', so "
            f"{quote(table.columns[name][row].as_py())} on {table.place(row)} could be misread. "
            "Write the numbers as in the training file, or correct the option 'decimal'."
        )

    def _dates(self, table: Table, name: str, rows: Rows, column: Column) -> Floats:
        text, codes = cells.distinct(column)
        words = text.to_pylist()
        days = read_dates(words, self.order or "dmy")
        doubtful = np.flatnonzero(cells.matches(text, r"^\s*\d\d?[-/.] ?\d\d?[-/.]"))
        other = days.copy()
        swapped: DateOrder = "dmy" if self.order == "mdy" else "mdy"
        other[doubtful] = read_dates([words[index] for index in doubtful], swapped)
        differs = (days < other) | (days > other)
        contradicted = np.isnan(other).sum() < np.isnan(days).sum()
        if differs.any() and (self.order is None or contradicted):
            position = int(differs[codes].argmax())
            raise InputError(
                f"{table.name}: {quote(words[codes[position]])} in column '{name}' on "
                f"{table.place(int(rows[position]))} could have the day or the month first. Write "
                'dates as 2024-01-31, or train with date_order = "dmy" or "mdy" to match the file.'
            )
        return np.where(np.isnan(days), other, days)[codes]
