"""Parsing delimited text row by row: quoted line breaks, blank rows, and rows that do not fit."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa

from flwr_vfl.data.cells import Rows, Text
from flwr_vfl.data.sources.dialect import Dialect
from flwr_vfl.data.sources.header import filled_width
from flwr_vfl.data.sources.limits import Limits
from flwr_vfl.errors import InputError


def parse_records(
    block: str, more: Iterator[str], first_line: int, dialect: Dialect, limits: Limits
) -> tuple[list[Text], Rows, int]:
    """Parse `block`, and as many lines of `more` as its last row needs.

    Returns
    -------
    columns : list of Arrow strings
    lines : ndarray
        The line on which each row starts.
    next_line : int
        The first line that was not read.
    """
    if not block.strip("\n"):
        empty = [pa.array([], pa.string())] * len(dialect.headers)
        return empty, np.zeros(0, np.int64), first_line + len(block)
    lines = io.StringIO(block, newline="").readlines()
    held: list[str] = []

    def feed() -> Iterator[str]:
        for text in chain(lines, more):
            held.append(text)
            yield text
        # The reader asks for a line beyond the end only while a quote is open.
        raise _open_quote(limits.name, line)

    reader = csv.reader(feed(), delimiter=dialect.separator, skipinitialspace=dialect.padded)
    headers = [header.strip() for header in dialect.headers]
    width = len(headers)
    rows, starts = [], []
    while reader.line_num < len(lines):
        line = first_line + reader.line_num
        held.clear()
        try:
            row = next(reader)
        except csv.Error:
            if len(held) == 1:
                limits.cell(len(held[0]), f"line {line}")
            raise _open_quote(limits.name, line) from None
        if len(held) > 1 and not _quotes_pair_up(held, dialect.separator):
            raise _open_quote(limits.name, line)
        filled = filled_width(row)
        if not filled or row == ["\x1a"] or _repeats(row, headers):
            continue
        if len(row) < width and row[0].lstrip().startswith("#") and filled == 1:
            continue
        # An unquoted separator in a row that ends with an empty cell looks like a trailing one.
        if not width <= len(row) <= dialect.width or filled > width:
            raise _ragged(limits.name, line, len(row), dialect)
        rows.append(row if len(row) == width else row[:width])
        starts.append(line)
    columns = zip(*rows, strict=True) if rows else [()] * width
    arrays = [pa.array(column, pa.string()) for column in columns]
    return arrays, np.array(starts, np.int64), first_line + reader.line_num


def _repeats(row: list[str], headers: list[str]) -> bool:
    """Tell whether `row` is the header again, as where two exports were joined."""
    return row[0].strip(' \ufeff"') == headers[0] and (
        [cell.strip() for cell in row[1 : len(headers)]] == headers[1:]
    )


def _quotes_pair_up(lines: list[str], separator: str) -> bool:
    """Tell a cell with line breaks from two stray quotes that swallow the rows between them."""
    unpadded = [re.sub(r'" +', '"', line) if separator != " " else line for line in lines]
    try:
        next(csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _open_quote(name: str, line: int) -> InputError:
    return InputError(
        f"{name}: a quote opens on line {line} and is not closed properly. Close it, and write a "
        'quote inside a quoted cell twice ("").'
    )


def _ragged(name: str, line: int, count: int, dialect: Dialect) -> InputError:
    width = len(dialect.headers)
    fix = (
        f"Put quotes around any cell that contains {dialect.separator!r}."
        if count > width
        else "Add the missing cells, or remove the line if it is not a row of data."
    )
    return InputError(
        f"{name}: line {line} has {count} cell{'s' if count > 1 else ''}, but the header on line "
        f"{dialect.header_line} has {width}. {fix}"
    )
