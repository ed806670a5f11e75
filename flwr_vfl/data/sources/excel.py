"""Reading one worksheet of an Excel workbook."""

import re
import warnings
from collections.abc import Iterator
from datetime import date, timedelta
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import pyarrow as pa

from flwr_vfl.data.cells import ColumnBuilder
from flwr_vfl.data.names import Names, fold, listing
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.header import SEARCHED_ROWS, filled_width, find_header
from flwr_vfl.data.sources.limits import Limits
from flwr_vfl.data.sources.sheet import Sheet, verbatim_flags
from flwr_vfl.errors import InputError

# Excel keeps 15 digits of a number and replaces the rest with zeros.
_FIRST_ROUNDED = 10**15


class _Number(str):
    """The text of a cell that Excel holds as a number."""

    __slots__ = ()


def read_excel(path: Path, options: ReadOptions, name: str) -> Sheet:
    """Read the sheet that `options` names, or else the only one that has the id column."""
    limits = Limits(name, options)
    limits.archive(path)
    with path.open("rb") as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles, which are not read.
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        worksheet = _choose(book, options, name)
        sheet = _read(_rows(worksheet), limits)
        if len(book.worksheets) > 1:
            sheet.notes.append(f"Read the sheet '{worksheet.title}'.")
    return sheet


def _choose(book: Any, options: ReadOptions, name: str) -> Any:
    if options.sheet is not None:
        titles = [sheet.title for sheet in book.worksheets]
        title = Names(titles, name).find(options.sheet)
        if title is None:
            raise InputError(
                f"{name}: there is no sheet '{options.sheet}'. Choose from {listing(titles)}.",
                key="sheet",
            )
        return book[title]
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    found = [(s, find_header(list(islice(_rows(s), SEARCHED_ROWS)), options)) for s in visible]
    filled = [(sheet, header[1]) for sheet, header in found if header is not None]
    candidates = [sheet for sheet, has_id in filled if has_id] or [sheet for sheet, _ in filled]
    if len(candidates) > 1:
        raise InputError(
            f"{name}: the data could be in any of the sheets "
            f"{listing([sheet.title for sheet in candidates])}. Name one with the option 'sheet'.",
            key="sheet",
        )
    return (candidates or book.worksheets)[0]


def _rows(worksheet: Any) -> Iterator[list[str]]:
    worksheet.reset_dimensions()  # Some writers declare a wrong extent, which would hide rows.
    return ([_text(cell) for cell in row] for row in worksheet.iter_rows())


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, date):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        # A format of zeros is how Excel shows the id 007.
        layout = cell.number_format or ""
        return _Number(str(int(value)).zfill(len(layout) if set(layout) == {"0"} else 0))
    return _Number(value) if isinstance(value, float) else str(value)


def _read(rows: Iterator[list[str]], limits: Limits) -> Sheet:
    name, options = limits.name, limits.options
    first = list(islice(rows, SEARCHED_ROWS))
    found = find_header(first, options)
    if found is None:
        raise InputError(
            f"{name}: the sheet is empty. Fill it, or name another with 'sheet'.", key="sheet"
        )
    position = found[0]
    headers = first[position]
    body, lines, width = [], [], filled_width(headers)
    for line, row in enumerate(chain(first[position + 1 :], rows), position + 2):
        filled = filled_width(row)
        if filled and row != headers:
            width = max(width, filled)
            body.append(row[:filled])
            lines.append(line)
            limits.rows(len(body))
            limits.columns(width)
            limits.size(8 * width * len(body))
    headers = [str(header) for header in headers + [""] * width][:width]
    key = {fold(column) for column in options.id_columns}
    columns = []
    for index, verbatim in enumerate(verbatim_flags(headers, options)):
        cells = [row[index] if index < len(row) else "" for row in body]
        if verbatim and fold(headers[index]) in key | {""}:
            _check_digits(cells, lines, name)
        else:
            cells = [_unambiguous(cell) for cell in cells]
        typed = all(isinstance(cell, _Number) for cell in cells if cell)
        builder = ColumnBuilder(verbatim, "." if typed else options.decimal)
        builder.add(pa.array([str(cell) for cell in cells], pa.string()))
        columns.append(builder.finish())
    return Sheet(name, headers, columns, np.array(lines, np.int64))


def _unambiguous(cell: str) -> str:
    """Keep the number 1.234 from being read as thousands, next to cells of text."""
    looks_grouped = isinstance(cell, _Number) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell)
    return _Number(cell + "0") if looks_grouped else cell


def _check_digits(ids: list[str], lines: list[int], name: str) -> None:
    for cell, line in zip(ids, lines, strict=True):
        if isinstance(cell, _Number) and abs(float(cell)) >= _FIRST_ROUNDED:
            raise InputError(
                f"{name}: the id on row {line} is a number of more than 15 digits, and Excel "
                "does not keep the rest. Export the ids again into a column formatted as text."
            )
