"""Choosing a column's encoder from the training rows, or leaving the column out."""

from dataclasses import replace

import numpy as np

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Floats
from flwr_vfl.data.features.categories import CategoryEncoder, TagEncoder
from flwr_vfl.data.features.quantities import QuantityEncoder
from flwr_vfl.data.names import listing, looks_like_id, quote
from flwr_vfl.data.options import ColumnKind, ReadOptions
from flwr_vfl.data.values.conventions import Conventions
from flwr_vfl.data.values.parsing import Parser
from flwr_vfl.data.values.recognition import recognise, tag_separator
from flwr_vfl.data.values.units import Units, find_units, without_units
from flwr_vfl.errors import InputError
from flwr_vfl.kinds.vectors import VectorEncoder, vector_kind

# Each is a dataclass with `kind`, `place`, `encode` and `check`, and is stored as its fields.
ColumnEncoder = QuantityEncoder | CategoryEncoder | TagEncoder | VectorEncoder
# A column's encoder, or None if it is left out, a remark for a listing, and a warning.
Decision = tuple[ColumnEncoder | None, str, str]

# With fewer rows than this, values that never repeat are no sign of an id.
_FEW_ROWS = 10


def decide(file: Conventions, name: str, kind: ColumnKind | None, options: ReadOptions) -> Decision:
    """Fit an encoder to the column `name`, as `kind` or else as what its training rows suggest."""
    if kind == "ignore":
        return None, "as the option 'columns' asks", ""
    column = file.table.columns[name].take(file.rows)
    units = find_units(column) if kind in (None, "number") else ()
    if units:
        file = Conventions(without_units(file.table, name, units)[0], file.rows)
    found = kind or recognise(file.table.columns[name].take(file.rows) if units else column)
    if kind is None and found == "category":
        found = vector_kind(name, column) or found
    if found in ("text", "image"):
        vectors = VectorEncoder.fit(file.table, file.rows, name, found, options)
        return (
            (vectors, vectors.remark, "")
            if vectors
            else _left_out(name, f"it has no two {found}s that differ")
        )
    if found in ("category", "tags"):
        return _words(name, column, found, kind is not None, options)
    return _quantities(file, name, found, units, options, kind is not None)


def _left_out(name: str, why: str, keep_as: str = "") -> Decision:
    fix = f' To keep it, set columns = {{ "{name}" = "{keep_as}" }}.' if keep_as else ""
    return None, why, f"Column '{name}' is left out: {why}.{fix}"


def _quantities(
    file: Conventions, name: str, kind: str, units: Units, options: ReadOptions, forced: bool
) -> Decision:
    table, rows, parser = file.table, file.rows, Parser.fit(kind, file, name, options.date_order)
    values = parser.parse(table, name, rows)
    present = values[~np.isnan(values)]
    if not len(present):
        if stray := parser.strays(table, name, values, rows):
            message = f"{table.name}: {stray}. Give it another kind in 'columns'."
            raise InputError(message, key="columns")
        return _left_out(name, "it is empty")
    if present.min() == present.max() and len(present) == len(values) and len(units) < 2:
        return _left_out(name, "it is constant")
    if not (forced or units) and kind == "number" and identifies_rows(name, present):
        return _left_out(name, "it looks like an id", "number")
    codes = parser.placeholders(options, name, table.name)
    words = cells.count_keys(table.columns[name].take(rows[np.isnan(values)]))
    encoder = QuantityEncoder.fit(parser, values, words, codes, options.max_categories)
    missing = len(values) - len(present) + np.isin(present, codes).sum()
    remarks = {
        f"{missing:,} missing": missing,
        f"{np.isinf(present).sum():,} infinite": np.isinf(present).any(),
        f"in {listing([unit for unit in units if unit])}": units,
        "decimal comma": parser.decimal == ",",
        f"order {parser.order}": parser.order,
        f"also {listing(encoder.words, 3)}": encoder.words,
    }
    stray = parser.strays(table, name, values, rows, encoder.words)
    remark = ", ".join(text for text, applies in remarks.items() if applies)
    return replace(encoder, units=units), remark, stray and f"{stray}: read as missing."


def identifies_rows(name: str, values: Floats) -> bool:
    """Tell a serial number from a measurement whose values merely happen to differ."""
    if len(values) < _FEW_ROWS or (values != np.floor(values)).any() or np.isinf(values).any():
        return False
    if len(np.unique(values)) < len(values):
        return False
    # Whole-number measurements this crowded would have repeated many times by chance.
    expected_repeats = len(values) ** 2 / 2 / (np.ptp(values.clip(-1e300, 1e300)) + 1)
    return looks_like_id(name) or bool(expected_repeats > 15)


def _words(
    name: str, column: cells.Column, kind: ColumnKind, forced: bool, options: ReadOptions
) -> Decision:
    counts = cells.count_keys(column)
    if len(counts) == 1:
        return _left_out(name, "it is empty" if "" in counts else "it is constant")
    if kind == "tags":
        separator = tag_separator(cells.sample(cells.as_text(column)), forced)
        tags = TagEncoder.fit(counts, separator, options.max_categories)
        return tags, f"{len(tags.tags):,} tags", ""
    sizes = np.array([count for key, count in counts.items() if key])
    present, single = sizes.sum(), [key for key, count in counts.items() if key and count == 1]
    # Among few rows, real categories occur once by chance.
    unrepeated = len(single) > present / 2 if present >= 5 * _FEW_ROWS else len(single) == present
    if not forced and present >= _FEW_ROWS and unrepeated and sizes[sizes > 4].sum() < present / 5:
        why = f"it looks like an id or a name (most values occur once, such as {quote(single[0])})"
        return _left_out(name, why, "text")
    encoder = CategoryEncoder.fit(counts, options.max_categories)
    remark, rest = f"{len(counts):,} categories", len(counts) - len(encoder.categories)
    remark += f", of which the {rest:,} rarest count as one" if rest else ""
    return encoder, remark, f"Column '{name}' has {remark}." if rest > len(single) + 1 else ""
