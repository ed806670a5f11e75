"""Reading numbers as people write them: ``1.234,5``, ``$1,200``, ``12%``, ``(300)``."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Floats, Mask, Text
from flwr_vfl.data.options import DecimalMark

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
        wide = cells.matches(rest, r"[\x{ff01}-\x{ff5e}]")  # Digits typed in East Asian mode.
        if wide.any():
            rest = pc.if_else(wide, pc.utf8_normalize(rest, "NFKC"), rest)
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
