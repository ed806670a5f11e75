"""Reading the split column, which holds either each row's part or its date."""

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Floats, Mask, Rows
from flwr_vfl.data.labels.splitting import TEST, TRAIN, VALIDATION
from flwr_vfl.data.names import quote
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.dates import read_dates
from flwr_vfl.data.values.parsing import Parser
from flwr_vfl.errors import InputError

_PARTS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "holdout"), TEST),
}
_YEAR_OR_MONTH = r"^\s*(19|20)\d\d(0[1-9]|1[0-2])?\s*$"
_LONGEST_PAUSE = 20 * 365


def read_split_column(
    table: Table, name: str, rows: Rows
) -> tuple[NDArray[np.int8], None] | tuple[None, Floats]:
    """Return the part of each of `rows` and None, or None and its date in days since 1970."""
    words, codes = cells.distinct(table.columns[name].take(rows))
    split = np.array([_PARTS.get(key, -1) for key in cells.category_keys(words)], np.int8)[codes]
    unread, wanted = split < 0, "train, validation or test"
    if unread.all():
        days = Parser("date").parse(table, name, rows)
        if (short := cells.matches(words, _YEAR_OR_MONTH)).any():
            digits = [word.strip() for word in words.filter(short).to_pylist()]
            starts = np.full(len(words), np.nan)
            starts[short] = read_dates([f"{d[:4]}-{d[4:] or '01'}-01" for d in digits], "ymd")
            days = np.where(short[codes], starts[codes], days)
        if not (unread := np.isnan(days)).any():
            return None, days
        wanted = f"{wanted}, or else a date," if unread.all() else "a date such as 2024-01-31"
    if unread.any():
        first = np.flatnonzero(unread)[rows[unread].argmin()]
        raise InputError(
            f"{table.name}: the split column '{name}' has {quote(words[codes[first]].as_py())} on "
            f"{table.place(rows[first])}. Write {wanted} in every labelled row."
        )
    if not (split == TRAIN).any():
        raise InputError(f"{table.name}: no row says train in '{name}'. Mark the training rows.")
    return split, None


def find_undated(table: Table, name: str, rows: Rows, days: Floats, options: ReadOptions) -> Mask:
    """Tell which `days` stand for none, as 9999-12-31 does: declared, or decades from the rest."""
    distinct = np.setdiff1d(days, Parser("date").placeholders(options, name, table.name))
    eras = np.split(distinct, 1 + np.flatnonzero(np.diff(distinct) > _LONGEST_PAUSE))
    if (undated := ~np.isin(days, max(eras, key=len))).any():
        table.note(
            f"{table.cell(name, rows[undated.argmax()])} stands for no date. The "
            f"{undated.sum():,} such rows are training rows."
        )
    return undated
