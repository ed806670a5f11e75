"""Writing CSV that a spreadsheet cannot mistake for formulas.

A text cell whose first visible character is ``=``, ``+``, ``-`` or ``@``, or that starts with a
tab or a carriage return, gets an apostrophe in front, unless it is a plain number. Such a cell
that already starts with apostrophes gets one more, so removing one always gives the original.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")
_NUMBER = re.compile(r"[+-](?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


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
    header = [_text_cell(str(name)) for name in frame.columns]
    columns = [_cells(frame.iloc[:, position]) for position in range(frame.shape[1])]
    lines = map(",".join, [header, *zip(*columns, strict=True)])
    return "".join((line or '""') + "\n" for line in lines).encode()


def _cells(column: pd.Series) -> list[str]:
    if column.dtype.kind == "b":
        cells = [str(value).lower() for value in column]
    elif column.dtype.kind in "iuf":
        cells = [str(value) for value in column.array]
    else:
        cells = [_text_cell(str(value)) for value in column]
    return ["" if absent else cell for cell, absent in zip(cells, column.isna(), strict=True)]


def _text_cell(text: str) -> str:
    # Semicolons and tabs are quoted too, because a spreadsheet may be set to split on them.
    text = escape(text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
