"""Deciding from the training rows what a column is, and whether it is worth keeping."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Column, Floats, Mask, Rows, Text
from flwr_vfl.data.features.encoders import CategoryEncoder, ColumnEncoder, ValueEncoder
from flwr_vfl.data.names import listing, looks_like_id, quote
from flwr_vfl.data.options import ColumnKind, ReadOptions
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.codes import are_codes
from flwr_vfl.data.values.conventions import Conventions
from flwr_vfl.data.values.dates import read_dates
from flwr_vfl.data.values.numbers import read_numbers
from flwr_vfl.data.values.parsing import Parser
from flwr_vfl.data.values.placeholders import find_placeholders, read_codes, spell
from flwr_vfl.data.values.spellings import near_duplicates
from flwr_vfl.errors import InputError

# The kind of a column is told from this many training rows, spread evenly.
_SAMPLE = 2000
# With fewer rows than this, values that never repeat are no sign of an id.
_FEW_ROWS = 10
_MANY_VALUES = 20


@dataclass(frozen=True)
class Decision:
    """A column's encoder, or None if it is left out, a remark for a listing, and a warning."""

    encoder: ColumnEncoder | None
    remark: str
    warning: str = ""


def decide(
    training: Conventions,
    name: str,
    kind: ColumnKind | None,
    declared: Sequence[str] | None,
    options: ReadOptions,
) -> Decision:
    """Fit an encoder to the column `name`, as `kind` or else as what its training rows suggest.

    `declared` are its placeholders, beside those that are found. With None, it has none at all.
    """
    table, rows = training.table, training.rows
    if kind == "ignore":
        return Decision(None, "as the option 'columns' asks")
    found = kind or _recognise(cells.take(table.columns[name], rows))
    if found == "category":
        return _categories(table, name, rows, kind is not None, options)
    if found == "date":
        parser = Parser("date", order=options.date_order or training.date_order(name))
    elif found == "boolean":
        parser = Parser("boolean")
    else:
        parser = Parser("number", training.decimal(name))
    return _values(table, name, rows, parser, kind is not None, declared)


def _left_out(name: str, why: str, fix: str = "") -> Decision:
    return Decision(None, why, f"Column '{name}' is left out: {why}.{fix}")


def _recognise(column: Column) -> ColumnKind:
    if isinstance(column, np.ndarray):
        return "boolean" if ((column == 0) | (column == 1) | np.isnan(column)).all() else "number"
    present = column.filter(~cells.is_missing(column))
    if not len(present):
        return "number"
    text = present.take(np.arange(0, len(present), -(-len(present) // _SAMPLE)))
    keys = cells.category_keys(text)
    truths = np.array([key in cells.BOOLEANS for key in keys])
    # One-letter codes such as "f" and "n" may be two categories, not two ways to say no.
    mixes_letters = {"t", "f"} & set(keys) and {"y", "n"} & set(keys)
    numbers = read_numbers(text).valid
    if _mostly(truths, text, share=0.99) and not (numbers & ~truths).any() and not mixes_letters:
        return "boolean"
    if _mostly(numbers, text):
        return "number"
    words = text.to_pylist()
    dates = ~np.isnan(read_dates(words, "dmy")) | ~np.isnan(read_dates(words, "mdy"))
    return "date" if _mostly(dates, text) else "category"


def _mostly(valid: Mask, text: Text, share: float = 0.9) -> bool:
    """Tell whether the cells that are not `valid` are few enough to be read as missing."""
    strays = int((~valid).sum())
    if strays <= (1 - share) * len(valid) or (strays == 1 and len(valid) > 3):
        return True
    # A word or two, such as "refused", may stand in for any number of measurements.
    return (
        len(text.filter(~valid).unique()) <= 3 and len(text.filter(valid).unique()) > _MANY_VALUES
    )


def _values(
    table: Table,
    name: str,
    rows: Rows,
    parser: Parser,
    forced: bool,
    declared: Sequence[str] | None,
) -> Decision:
    values = parser.parse(table, name, rows)
    stray = parser.strays(table, name, values, rows)
    present = values[~np.isnan(values)]
    if not len(present):
        if stray:
            raise InputError(
                f"{table.name}: {stray}. Give it another kind in 'columns'.", key="columns"
            )
        return _left_out(name, "it is empty")
    if present.min() == present.max() and len(present) == len(values):
        return _left_out(name, "it is constant")
    if not forced and parser.kind == "number" and _identifies_rows(name, present):
        return _left_out(name, "it looks like an id", _override(name, "number"))
    remarks = [f"{len(values) - len(present):,} missing"] if len(present) < len(values) else []
    if infinite := np.isinf(present).sum():
        remarks.append(f"{infinite:,} infinite")
    if parser.decimal == ",":
        remarks.append("decimal comma")
    if parser.order is not None:
        remarks.append(f"order {parser.order}")
    warnings = [f"{stray}: read as missing."] if stray else []
    codes = set(read_codes(declared or (), parser, table.name))
    real = present[~np.isin(present, list(codes))]
    if declared is not None and (found := find_placeholders(real)):
        codes.update(found)
        warnings.append(
            f"Column '{name}' has {spell(found, parser.kind == 'date')} in "
            f"{np.isin(real, found).mean():.1%} of its values, far from all others: read as "
            "missing, with a flag of its own. Declare such codes under 'placeholders'."
        )
        real = real[~np.isin(real, found)]
    encoder = ValueEncoder.fit(parser, values, codes)
    if encoder.placeholders:
        remarks.append(f"placeholder {spell(encoder.placeholders, parser.kind == 'date')}")
    if not forced and parser.kind == "number" and are_codes(name, real):
        warnings.append(
            f"Column '{name}' is read as a quantity, and may hold codes, such as {real[0]:.0f}. If "
            f'so, set columns = {{ "{name}" = "category" }}.'
        )
    return Decision(encoder, ", ".join(remarks), " ".join(warnings))


def _identifies_rows(name: str, values: Floats) -> bool:
    """Tell a serial number from a measurement whose values merely happen to differ."""
    if len(values) < _FEW_ROWS or (values != np.floor(values)).any() or np.isinf(values).any():
        return False
    if len(np.unique(values)) < len(values):
        return False
    # Whole-number measurements this crowded would have repeated many times by chance.
    expected_repeats = len(values) ** 2 / 2 / (np.ptp(values.clip(-1e300, 1e300)) + 1)
    return looks_like_id(name) or bool(expected_repeats > 15)


def _categories(
    table: Table, name: str, rows: Rows, forced: bool, options: ReadOptions
) -> Decision:
    words, codes = cells.distinct(cells.take(table.columns[name], rows))
    counts: Counter[str] = Counter()
    for key, count in zip(cells.category_keys(words), np.bincount(codes).tolist(), strict=True):
        counts[key] += count
    if len(counts) == 1:
        return _left_out(name, "it is empty" if "" in counts else "it is constant")
    present = len(rows) - counts[""]
    single = [key for key, count in counts.items() if key and count == 1]
    # Among few rows, real categories occur once by chance.
    unrepeated = len(single) > present / 2 if present >= 5 * _FEW_ROWS else len(single) == present
    if not forced and present >= _FEW_ROWS and unrepeated:
        prose = np.mean([key.count(" ") for key in single]) >= 2
        why = "it looks like free text" if prose else "it looks like an id"
        example = f", such as {quote(words[0].as_py())}" if words[0].as_py().strip() else ""
        return _left_out(name, f"{why} (most values occur once{example})", _override(name))
    encoder = CategoryEncoder.fit(counts, options.max_categories)
    remark = f"{len(counts):,} categories"
    if encoder.has_rest:
        remark += f", of which all but the {options.max_categories:,} most frequent share a feature"
    warnings = [f"Column '{name}' has {remark}."] if encoder.has_rest else []
    if alike := near_duplicates(encoder.categories):
        warnings.append(
            f"In column '{name}', {listing(alike[0])} differ only in punctuation or letter width, "
            "and are read as different categories. If they are one, correct the file."
        )
    return Decision(encoder, remark, " ".join(warnings))


def _override(name: str, kind: str = "category") -> str:
    return f' To keep it, set columns = {{ "{name}" = "{kind}" }}.'
