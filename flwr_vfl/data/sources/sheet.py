"""`Sheet`, the raw columns that each reader returns, and its conversion into a `Table`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Column, Rows, Text
from flwr_vfl.data.ids import join_key, looks_rounded, normalize_id
from flwr_vfl.data.names import Names, fold, listing, looks_like_id, quote, tidy
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.layout import check_layout
from flwr_vfl.data.sources.limits import Limits
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.recognition import recognise
from flwr_vfl.data.writing import unescape
from flwr_vfl.errors import InputError

_TOTAL = re.compile(
    r"\s*(grand total|totals?|sum|summe|gesamt|totale|totaal)\s*:?\s*", re.IGNORECASE
)


@dataclass
class Sheet:
    """Columns under their headers, the id among them. The other fields are as in `Table`."""

    name: str
    headers: list[str]
    columns: list[Column]
    lines: Rows
    unit: str = "row"
    separator: str = ""
    padded: bool = False  # If cells in general are, padding is no part of an id.
    guessed_encoding: bool = False
    notes: list[str] = field(default_factory=list)


def verbatim_flags(headers: Sequence[str], options: ReadOptions) -> list[bool]:
    """Tell which columns must keep their spelling. An unnamed first one may be the id."""
    wanted = {fold(name) for name in options.verbatim_columns}
    names = _renamed(headers, options)
    return [fold(name) in wanted or not (index or name) for index, name in enumerate(names)]


def _renamed(headers: Sequence[str], options: ReadOptions) -> list[str]:
    renames = {fold(name): new for name, new in options.rename.items()}
    return [renames.get(fold(header), tidy(header)) for header in headers]


def split_key(sheet: Sheet, options: ReadOptions) -> tuple[list[Column], dict[str, Column]]:
    """Return the id's columns, and the others by name, after checking the limits."""
    sheet.headers = _renamed(sheet.headers, options)
    if not {fold(name) for name in options.id_columns} & set(map(fold, sheet.headers)):
        check_layout(sheet.name, sheet.headers, sheet.columns, sheet.separator)
    columns = _named_columns(sheet)
    key = _key_columns(sheet, columns, options)
    if not len(sheet.lines):
        raise InputError(f"{sheet.name}: it has no rows. Export the data again, with its rows.")
    for column in columns.values():
        if not isinstance(column, np.ndarray):
            lengths = pc.utf8_length(column).to_numpy()
            place = f"{sheet.unit} {sheet.lines[lengths.argmax()]}"
            Limits(sheet.name, options).cell(lengths.max(), place)
    if "" in columns and "" not in key and _is_index(columns[""]):
        del columns[""]
        sheet.notes.append("The unnamed first column is left out: it looks like row numbers.")
    parts = [columns.pop(name) for name in key]
    return parts, {name or "unnamed 1": column for name, column in columns.items()}


def spell_ids(sheet: Sheet, key: list[Column]) -> list[str]:
    """Return each row's id as text."""
    parts = [_id_cells(sheet, column) for column in key]
    return parts[0] if len(parts) == 1 else [join_key(row) for row in zip(*parts, strict=True)]


def build_table(sheet: Sheet, options: ReadOptions) -> Table:
    """Take the ids out of `sheet`, and check them and the limits."""
    key, columns = split_key(sheet, options)
    ids = np.array(written := spell_ids(sheet, key), dtype=object)
    table = Table(sheet.name, ids, ids, sheet.lines, sheet.unit, columns, notes=sheet.notes)
    table.separator, table.decimal = sheet.separator, options.decimal
    table.date_order, table.guessed_encoding = options.date_order, sheet.guessed_encoding
    if options.normalize_ids:
        table.ids = np.array([normalize_id(text) for text in written], dtype=object)
    if len(set(table.ids)) < len(table):
        raise _duplicates(table)
    # Where the other ids have no digits, "Total" may be a name like any other.
    if len(ids) > 1 and _TOTAL.fullmatch(ids[-1]) and all(re.search(r"\d", i) for i in ids[:-1]):
        table.note(f"The row {quote(ids[-1])} on {table.place(-1)} is left out as a total.")
        return table.take(np.arange(len(table) - 1))
    return table


def _named_columns(sheet: Sheet) -> dict[str, Column]:
    """Key the columns by name. The first that has cells is ``""`` if it has no name."""
    columns: dict[str, Column] = {}
    for position, (name, column) in enumerate(zip(sheet.headers, sheet.columns, strict=True), 1):
        if not name:
            absent = np.isnan if isinstance(column, np.ndarray) else cells.is_missing
            if absent(column).all():
                continue
            name = f"unnamed {position}" if columns else ""
        if name in columns:
            raise InputError(
                f"{sheet.name}: two columns are named {quote(name)}. Rename or remove one."
            )
        columns[name] = column
    return columns


def _key_columns(sheet: Sheet, columns: dict[str, Column], options: ReadOptions) -> list[str]:
    names = Names(columns, sheet.name)
    key = []
    for wanted in options.id_columns:
        found = names.find(wanted)
        if found is None and len(options.id_columns) == 1 and _unnamed_is_id(columns):
            found = ""
            sheet.notes.append(f"There is no column '{wanted}': the unnamed first one is the id.")
        if found is None or found in key:
            likely = [name for name in columns if looks_like_id(name)]
            choices = " or ".join(map(quote, likely[:5]))
            hint = f"Did you mean {choices}?" if likely else names.hint(wanted)
            if sheet.guessed_encoding and not "".join([wanted, *columns]).isascii():
                hint += " The file's encoding is a guess: name it with the option 'encoding'."
            unnamed = ' For the unnamed first column, set id = "".' if "" in columns else ""
            raise InputError(
                f"{sheet.name}: there is no id column '{wanted}'. {hint} "
                f"Name the column that identifies a row with the option 'id' (--id).{unnamed}",
                key="id",
            )
        key.append(found)
    return key


def _unnamed_is_id(columns: dict[str, Column]) -> bool:
    # pandas and R write row numbers there. Matching on those would pair the wrong rows silently.
    if "" not in columns or any(looks_like_id(name) for name in columns):
        return False
    numbers = cells.compact(cells.as_text(columns[""]), ".")
    return numbers is None or not (len(numbers) and numbers[0] <= 1 and all(np.diff(numbers) == 1))


def _is_index(column: Column) -> bool:
    text = cells.as_text(column)
    return bool(cells.matches(text, r"^\s*\d+\s*$").all()) and len(text.unique()) == len(text)


def _id_cells(sheet: Sheet, column: Column) -> list[str]:
    if isinstance(column, np.ndarray) and (np.abs(column) >= cells.LARGEST_EXACT).any():
        raise InputError(
            f"{sheet.name}: the ids are floating-point numbers, so their last digits were rounded "
            "off. Export the id column again as text."
        )
    text: Text = cells.as_text(column)
    trimmed = pc.utf8_trim_whitespace(text)
    empty = np.flatnonzero(cells.mask(pc.equal(trimmed, pa.scalar("", trimmed.type))))
    if len(empty):
        more = f" and {len(empty) - 1:,} more" if len(empty) > 1 else ""
        raise InputError(
            f"{sheet.name}: the id is empty on {sheet.unit} {sheet.lines[empty[0]]}{more}. "
            "Give every row an id, or remove the rows that have none."
        )
    ids: list[str] = (trimmed if sheet.padded else text).to_pylist()
    if sheet.unit == "line" and cells.mask(pc.starts_with(trimmed, "'")).any():
        return [unescape(cell) for cell in ids]
    return ids


def _duplicates(table: Table) -> InputError:
    repeated = [text for text, count in Counter(table.ids).items() if count > 1]
    rows: NDArray[np.intp] = np.flatnonzero([text == repeated[0] for text in table.ids])[:2]
    first, second = table.written_ids[rows]
    where = f"{table.unit}s {table.lines[rows[0]]} and {table.lines[rows[1]]}"
    if first != second:
        return InputError(
            f"{table.name}: {listing([first, second])} on {where} are duplicate ids once they are "
            "normalised. Make them differ, or switch off normalize_ids."
        )
    more = f", and {len(repeated) - 1:,} more ids repeat" if len(repeated) > 1 else ""
    unique = [
        name
        for name, column in table.columns.items()
        if looks_like_id(name) and len(cells.distinct(column)[0]) == len(table)
    ]
    dates = [name for name, column in table.columns.items() if recognise(column[:999]) == "date"]
    time = listing(dates[:1]) or "their column of dates"
    fix = f"If the rows are events, set 'time' to {time}, and 'until' to a cut-off. "
    if looks_rounded(first):
        fix = "A program seems to have rounded the ids as numbers: export them again as text."
    elif unique:
        fix += f"If {listing(unique)} identifies a row, name it with the option 'id' (--id)."
    else:
        fix += "Otherwise keep one row per id, or name all the columns that together identify one."
    return InputError(
        f"{table.name}: duplicate id {quote(first)} on {where}{more}. {fix}",
        key="id" if unique else "time" * bool(dates),
    )
