"""Taking the unit off numbers such as ``74 bhp``, ``3 years`` or ``650万``."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Column, Rows, Text
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.numbers import read_numbers

Units = tuple[str, ...]

_UNIT = r"(\d)\s*([\pL\p{Sc}\p{So}/\x22']\D{0,20}?|\D{0,5}m[23])\s*$"
_MOST_UNITS = 4


def find_units(column: Column) -> Units:
    """Return the few units that nearly all numbers have, commonest first. Bare ones have ``""``."""
    if isinstance(column, np.ndarray):
        return ()
    words, codes = cells.distinct(cells.sample(column))
    numbers, units = _split(words)
    values, units = read_numbers(numbers).values(".")[codes], units[codes]
    # Zero needs no unit.
    counts = Counter(units[np.abs(values) > 0].tolist())
    common = {unit: count for unit, count in counts.most_common(_MOST_UNITS) if count > 1}
    return tuple(common) if any(common) and sum(common.values()) >= 0.9 * counts.total() else ()


def without_units(table: Table, name: str, units: Units) -> tuple[Table, Rows]:
    """Return `table` with `units` taken off the column `name`, and each row's unit, or -1."""
    if not units:
        return table, np.full(len(table), -1)
    words, codes = cells.distinct(column := table.columns[name])
    numbers, found = _split(words)
    which = np.select([found == unit for unit in units], range(len(units)), -1)
    if not isinstance(column, np.ndarray):
        column = pc.if_else(pa.array(which >= 0), numbers, words).take(codes)
    return replace(table, columns=table.columns | {name: column}), which[codes]


def _split(words: Text) -> tuple[Text, np.ndarray]:
    """Return the cells without a unit, and the units, in lower case and in the singular."""
    numbers = pc.replace_substring_regex(words, _UNIT, r"\1")
    has_unit = read_numbers(numbers).valid & ~read_numbers(words).valid
    units = pc.utf8_lower(pc.replace_substring_regex(words, rf"(?s)^.*?{_UNIT}", r"\2"))
    units = pc.replace_substring_regex(units, r"(\pL\pL)s?\.?$", r"\1")
    found = np.where(has_unit, units.to_numpy(zero_copy_only=False), "")
    return pc.if_else(pa.array(has_unit), numbers, words), found
