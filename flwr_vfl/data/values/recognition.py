"""Telling from its cells whether a column holds booleans, numbers, dates, times or tags."""

from collections import Counter

import numpy as np

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Column, Text
from flwr_vfl.data.options import ColumnKind
from flwr_vfl.data.values.dates import read_dates, read_times
from flwr_vfl.data.values.numbers import read_numbers

_MANY_VALUES = 20
_AROUND_A_TAG = " []{}'\""


def recognise(column: Column) -> ColumnKind:
    """Return the reading under which a sample of the cells has an order, or else ``category``."""
    if isinstance(column, np.ndarray):
        return "boolean" if ((column == 0) | (column == 1) | np.isnan(column)).all() else "number"
    text = cells.sample(column)
    keys, numbers = cells.category_keys(text), read_numbers(text).valid
    truths = np.array([key in cells.BOOLEANS for key in keys], bool)
    # One-letter codes such as "f" and "n" may be two categories, not two ways to say no.
    mixes_letters = {"t", "f"} & set(keys) and {"y", "n"} & set(keys)
    is_boolean = (~truths).sum() <= max(0.01 * len(text), len(text) > 3)
    if is_boolean and not (numbers & ~truths).any() and not mixes_letters:
        return "boolean"
    if numbers.mean() >= 0.9:
        return "number"
    if tag_separator(text):
        return "tags"
    words = text.to_pylist()
    dates = ~np.isnan(np.fmax(read_dates(words, "dmy"), read_dates(words, "mdy")))
    readings: dict[ColumnKind, cells.Mask] = {"number": numbers, "date": dates}
    readings["time"] = ~np.isnan(read_times(words))
    kind, valid = max(readings.items(), key=lambda reading: reading[1].sum())
    values, others = (len(text.filter(part).unique()) for part in (valid, ~valid))
    # The other words keep their identities, so only a column with little order is a category.
    has_order = valid.mean() >= (0.5 if values > 2 else 0.75) or values > max(_MANY_VALUES, others)
    return kind if has_order else "category"


def tag_separator(text: Text, is_certain: bool = False) -> str:
    """Return the mark between tags, or ``""`` if the cells do not seem to be lists."""
    lists = set(cells.category_keys(text))
    separator = max("|;,", key=lambda mark: sum(mark in cell for cell in lists))
    tags = [split_tags(cell, separator) for cell in lists]
    counts = Counter(tag for own in tags for tag in own)
    # Addresses and dates have a fixed number of parts, and the parts of prose do not repeat.
    are_lists = len({len(own) for own in tags if own}) > 1 and counts.total() > 2 * len(counts)
    return separator if are_lists or is_certain else ""


def split_tags(cell: str, separator: str) -> set[str]:
    """Return the tags of a cell such as ``a|b`` or ``['a', 'b']``."""
    return {tag.strip(_AROUND_A_TAG) for tag in cell.split(separator)} - {""}
