"""Diagnosing a missing id column: an unknown separator, or a file without a header."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Column
from flwr_vfl.data.names import listing, quote
from flwr_vfl.data.values.dates import read_dates
from flwr_vfl.data.values.numbers import read_numbers
from flwr_vfl.errors import InputError

_ROWS_COMPARED = 200


def check_layout(
    name: str, headers: Sequence[str], columns: Sequence[Column], separator: str
) -> None:
    """Refuse a file whose separator was not found, or whose first row is data.

    `separator` is the one that it was read with, and empty if it is not a text file.
    """
    if not headers or not headers[0].strip():
        return
    samples = [cells.as_text(column[:_ROWS_COMPARED]).to_pylist() for column in columns[:50]]
    if separator and len(headers) == 1 and (found := _common_mark(headers[0], samples[0])):
        fix = f'Set separator = "\\u{ord(found[0]):04x}", or save' if len(found) == 1 else "Save"
        raise InputError(
            f"{name}: each line is read as one cell, because its separator {quote(found)} is not "
            f"{quote(separator)}. {fix} the file with commas.",
            key="separator" if len(found) == 1 else "",
        )
    first = [header.strip() for header in headers[:50]]
    is_value = read_numbers(pa.array(first)).valid | ~np.isnan(read_dates(first, "dmy"))
    recurs = [cell in sample for cell, sample in zip(first, samples, strict=True)]
    # pandas names columns 0, 1, 2. In a labels file, "0,1" may as well be the first row.
    is_numbered = first == [str(position) for position in range(len(first))] and not (
        len(first) == 2 and recurs[1]
    )
    # Columns may be named after years or days, but a word above the first one's numbers is a name.
    is_named = not is_value[0] and read_numbers(pa.array(samples[0], pa.string())).valid.any()
    if not (is_numbered or is_named) and 2 * (is_value | np.array(recurs)).sum() >= len(first):
        raise InputError(
            f"{name}: it seems to have no header: its first row is {listing(first, 4)}. Add a "
            "first row that names the columns, the id among them."
        )


def _common_mark(header: str, rows: Sequence[str]) -> str | None:
    """Return a run of marks that the header and every row have equally often."""
    for mark in re.findall(r"[^\w ]+", header):
        if rows and all(row.count(mark) == header.count(mark) for row in rows):
            return str(mark)
    return None
