"""Reading numbers as people write them: ``1.234,5``, ``$1,200``, ``12%``, ``(300)``."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Column, Floats, Mask, Rows, Text
from flwr_vfl.data.names import quote
from flwr_vfl.data.options import DecimalMark
from flwr_vfl.data.table import Table
from flwr_vfl.errors import InputError

_CODES = "USD|EUR|GBP|JPY|CNY|RMB|CHF|CAD|AUD|NZD|INR|BRL|MXN|SEK|NOK|DKK|PLN|CZK|ZAR|KRW|SGD|HKD"
_CURRENCY = rf"(?:(?:US|CA|AU|NZ|HK|[ACRS])?\p{{Sc}}|{_CODES}|kr\.?|zł|Kč)"
# Applied in order, to the cells that are not bare digits and marks.
_REWRITES = (
    (r"[\x{a0}\x{2009}\x{202f}]", " "),
    (r"^=\x22(.*)\x22$|^'(.*)$", r"\1\2"),
    (r"[\x{2212}\x{2013}]", "-"),
    (rf"^([-+(]?) ?{_CURRENCY} ?", r"\1"),
    (rf" ?(?:{_CURRENCY}|%)(\)?)$", r"\1"),
    (r"^\( ?([^-+]*?) ?\)$|^([\d.,][^-+]*)-$", r"-\1\2"),
    (r"^([+-]) ", r"\1"),
)
_SPACED = r"^[+-]?\d{1,3}([ '\x{2019}]\d{3})+([.,]\d*)?$"


def _pattern(decimal: str, group: str) -> str:
    # The second form of grouping is India's, as in 12,34,567.
    grouped = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"
    digits = rf"(?:(?:\d+|{grouped})(?:{decimal}\d*)?|{decimal}\d+)"
    return rf"(?i)^[+-]?(?:{digits}(?:e[+-]?\d+)?|inf|infinity)$"


@dataclass(frozen=True)
class Readings:
    """Each cell's value if the decimal mark is a point, and if it is a comma. NaN if invalid."""

    point: Floats
    comma: Floats

    @property
    def valid(self) -> Mask:
        """Which cells are numbers under either mark."""
        return ~(np.isnan(self.point) & np.isnan(self.comma))

    @property
    def ambiguous(self) -> Mask:
        """Which cells, like ``1,234``, are a different number under each mark."""
        return (self.point < self.comma) | (self.point > self.comma)

    @property
    def evidence(self) -> DecimalMark | None:
        """The mark under which more cells are numbers, if there is one."""
        lead = np.isnan(self.comma).sum() - np.isnan(self.point).sum()
        return None if lead == 0 else "." if lead > 0 else ","

    def values(self, decimal: DecimalMark) -> Floats:
        """Return the numbers. `decimal` decides only the cells that could be read both ways."""
        first, second = (self.point, self.comma) if decimal == "." else (self.comma, self.point)
        return np.where(np.isnan(first), second, first)


def read_numbers(text: Text) -> Readings:
    """Read every cell both ways. A percentage becomes a fraction, as in a spreadsheet."""
    text = pc.utf8_trim_whitespace(text)
    divisor = np.ones(len(text))
    decorated = ~cells.matches(text, r"^[+-]?[\d.,]*$")
    if decorated.any():
        rest = text.filter(decorated)
        divisor[decorated] = np.where(cells.matches(rest, r"%\)?$"), 100.0, 1.0)
        for pattern, replacement in _REWRITES:
            if cells.matches(rest, pattern).any():
                rest = pc.replace_substring_regex(rest, pattern, replacement)
        joined = pc.replace_substring_regex(rest, r"[ '\x{2019}]", "")
        rest = pc.if_else(cells.matches(rest, _SPACED), joined, rest)
        text = pc.replace_with_mask(text, pa.array(decorated), rest)
    return Readings(_read(text, ".", ",") / divisor, _read(text, ",", ".") / divisor)


def _read(text: Text, decimal: str, group: str) -> Floats:
    valid = cells.matches(text, _pattern(f"[{decimal}]", f"[{group}]"))
    plain = pc.replace_substring(text.filter(valid), group, "")
    if decimal != ".":
        plain = pc.replace_substring(plain, decimal, ".")
    values = np.full(len(text), np.nan)
    values[valid] = plain.cast(pa.float64()).to_numpy()
    return values


def choose_decimal(table: Table, name: str, rows: Rows, readings: Readings) -> DecimalMark | None:
    """Return the decimal mark of the column `name`, whose cells in `rows` gave `readings`.

    The column's own cells decide, then those of the other columns, then the kind of file. The
    answer is None if nothing shows the mark and no cell depends on it.
    """
    if readings.evidence is not None:
        return readings.evidence
    if not readings.ambiguous.any():
        return None
    elsewhere = table_decimal(table, rows)
    if elsewhere is not None:
        return elsewhere
    row = int(rows[readings.ambiguous.argmax()])
    cell = table.columns[name][row].as_py()
    # A point is a decimal point unless semicolons hint otherwise. A comma separates thousands
    # in a comma-separated file, because a decimal comma calls for another separator.
    if table.separator == "," or ("." in cell and table.separator != ";"):
        return "."
    raise InputError(
        f"{table.name}: {quote(cell)} in column '{name}' on {table.place(row)} could have "
        'decimals or thousands. Set decimal = "." or decimal = "," to name the decimal mark.'
    )


def table_decimal(table: Table, rows: Rows) -> DecimalMark | None:
    """Return the decimal mark on which the numeric columns agree, if any shows one."""
    marks = {_shown_mark(cells.take(column, rows[:1000])) for column in table.columns.values()}
    marks.discard(None)
    return marks.pop() if len(marks) == 1 else None


def _shown_mark(column: Column) -> DecimalMark | None:
    if isinstance(column, np.ndarray):
        return "." if (column > np.floor(column)).any() else None
    readings = read_numbers(column.filter(~cells.is_missing(column)))
    return readings.evidence if 2 * readings.valid.sum() > len(readings.valid) else None
