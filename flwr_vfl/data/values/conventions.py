"""Inferring a file's decimal mark and date order, for cells that could be read in two ways."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Column, Rows
from flwr_vfl.data.names import quote
from flwr_vfl.data.options import DateOrder, DecimalMark
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.dates import STARTS_WITH_DAY_OR_MONTH, read_dates
from flwr_vfl.data.values.numbers import Readings, read_numbers
from flwr_vfl.errors import InputError

_ROWS_PER_COLUMN = 1000
_DISTINCT_DATES = 20_000


@dataclass
class Conventions:
    """The formats in `rows` of `table`. A column's own cells decide first, then other columns."""

    table: Table
    rows: Rows

    def decimal(self, name: str) -> DecimalMark | None:
        """Return the column's decimal mark, or None if nothing shows it and no cell needs it."""
        if self.table.decimal is not None:
            return self.table.decimal
        column = self.table.columns[name]
        if isinstance(column, np.ndarray):
            return self._shown_mark(column) or self.shared_decimal
        readings = read_numbers(column.take(self.rows))
        return readings.evidence or self.shared_decimal or self.usual_decimal(name, readings)

    @cached_property
    def shared_decimal(self) -> DecimalMark | None:
        """The decimal mark on which the numeric columns agree, if any shows one."""
        marks = {self._shown_mark(column) for column in self.table.columns.values()} - {None}
        return marks.pop() if len(marks) == 1 else None

    def usual_decimal(self, name: str, readings: Readings) -> DecimalMark | None:
        """Return the mark that this kind of file nearly always has, or refuse to guess."""
        if not readings.ambiguous.any():
            return None
        table, row = self.table, int(self.rows[readings.ambiguous.argmax()])
        cell = table.columns[name][row].as_py()
        # A point is a decimal point unless semicolons hint otherwise. A comma separates thousands
        # in a comma-separated file, because a decimal comma calls for another separator.
        if table.separator == "," or ("." in cell and table.separator != ";"):
            return "."
        raise InputError(
            f"{table.name}: {table.cell(name, row)} could have decimals or thousands. Set "
            'decimal = "." or decimal = "," to name the decimal mark.',
            key="decimal",
        )

    def date_order(self, name: str) -> DateOrder | None:
        """Return the column's order of day and month, or None if nothing shows it."""
        words = self._doubtful_dates(self.table.columns[name])
        order = _shown_order(words) or (self._shared_order if words else None)
        if order is not None and _could_start_with_year(words, order):
            raise InputError(
                f"{self.table.name}: dates such as {quote(words[0])} in column '{name}' could "
                f'start or end with the year. Set date_order = "ymd" or "{order}".',
                key="date_order",
            )
        return order

    @cached_property
    def _shared_order(self) -> DateOrder | None:
        columns = self.table.columns.values()
        orders = {_shown_order(self._doubtful_dates(column)) for column in columns} - {None}
        return orders.pop() if len(orders) == 1 else None

    def _doubtful_dates(self, column: Column) -> list[str]:
        if isinstance(column, np.ndarray):
            return []
        words = column.take(self.rows).unique()
        words = words.filter(cells.matches(words, STARTS_WITH_DAY_OR_MONTH))
        return list(words[:: 1 + len(words) // _DISTINCT_DATES].to_pylist())

    def _shown_mark(self, column: Column) -> DecimalMark | None:
        column = column.take(self.rows[:: 1 + len(self.rows) // _ROWS_PER_COLUMN])
        if isinstance(column, np.ndarray):
            # Only a text file writes its numbers with a mark.
            return "." if self.table.separator and (column > np.floor(column)).any() else None
        readings = read_numbers(column.filter(~cells.is_missing(column)))
        return readings.evidence if 2 * readings.valid.sum() > len(readings.valid) else None


def _shown_order(words: list[str]) -> DateOrder | None:
    lead = np.isnan(read_dates(words, "mdy")).sum() - np.isnan(read_dates(words, "dmy")).sum()
    return None if lead == 0 else "dmy" if lead > 0 else "mdy"


def _could_start_with_year(words: list[str], order: DateOrder) -> bool:
    """Tell whether dates like 24/01/31 lie much closer together when the year comes first."""
    year_first, year_last = read_dates(words, "ymd"), read_dates(words, order)
    both = ~np.isnan(year_first + year_last)
    return bool(both.mean() > 0.9 and 2 * np.ptp(year_first[both]) < np.ptp(year_last[both]))
