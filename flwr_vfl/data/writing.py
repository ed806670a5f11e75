"""Writing CSV that a spreadsheet cannot mistake for formulas.

A text cell whose first visible character is ``=``, ``+``, ``-`` or ``@``, or that starts with a
tab or a carriage return, gets an apostrophe in front, unless it is a plain number. Such a cell
that already starts with apostrophes gets one more, so removing one always gives the original.
"""

from __future__ import annotations

import csv
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")
_NUMBER = re.compile(r"[+-](?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


def escape(cell: str) -> str:
    """Return `cell` in a form that a spreadsheet shows as text."""
    return "'" + cell if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def unescape(cell: str) -> str:
    """Undo `escape`."""
    return cell[1:] if cell.startswith("'") and escape(cell[1:]) == cell else cell


def csv_bytes(frame: pd.DataFrame) -> bytes:
    """Return `frame`, without its index, as comma-separated UTF-8 that is safe to open.

    Missing values are empty cells, and booleans are ``true`` and ``false``.
    """
    text = frame.apply(_as_text)
    header = [escape(str(name)) for name in frame.columns]
    # A spreadsheet may be set to split on these characters, which minimal quoting leaves bare.
    quote_all = re.search(r"[;\t\r]", "".join([*header, *text.to_numpy().ravel()]))
    return text.to_csv(
        index=False,
        header=header,
        quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL,
        lineterminator="\n",
    ).encode()


def _as_text(column: pd.Series) -> pd.Series:
    text = column.astype(str).where(column.notna(), "")
    if column.dtype.kind == "b":
        return text.str.lower()
    return text if column.dtype.kind in "iuf" else text.map(escape)
