"""Cutting the label holder's columns into a few groups each, for scores by group."""

from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Floats, Rows
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.conventions import Conventions
from flwr_vfl.data.values.numbers import read_numbers
from flwr_vfl.data.values.parsing import Parser
from flwr_vfl.data.values.recognition import recognise
from flwr_vfl.errors import InputError

# A value that fewer rows share gives no reliable score, and could name a person.
FEWEST_ROWS = 30
OTHER, MISSING = "(other)", "(missing)"
_MOST_GROUPS, _FEW_NUMBERS, _RANGES = 100, 12, 5


class Groups(NamedTuple):
    """The groups' names, and each row's position among them."""

    names: list[str]
    codes: NDArray[np.uint8]


def group_column(table: Table, name: str, rows: Rows, kind: str | None = None) -> Groups:
    """Return the groups of `rows`: a column's categories, or fifths of its numbers or dates.

    `kind` is how the settings say to read the column, if they do.
    """
    column = table.columns[name].take(rows)
    # The column may be one that training ignores, so an ambiguous one is no error.
    with suppress(InputError):
        if kind != "category" and (found := recognise(column)) in ("number", "date"):
            values = Parser.fit(found, Conventions(table, rows), name).parse(table, name, rows)
            if len(np.unique(values[np.isfinite(values)])) > _FEW_NUMBERS:
                return _ranges(values, found == "date")
    return _categories(*cells.distinct(column))


def _ranges(values: Floats, is_date: bool) -> Groups:
    known = np.isfinite(values)
    # Rounded, so that no edge is one row's exact value.
    edges = np.quantile(values[known], np.arange(1, _RANGES) / _RANGES)
    if is_date:
        edges = np.unique(np.floor(edges))
        texts, values = [str(edge) for edge in edges.astype("datetime64[D]")], np.floor(values)
    else:
        spread = np.ptp(edges) or np.abs(edges).max() or 1.0
        edges = np.unique(edges.round(2 - int(np.floor(np.log10(spread)))))
        texts = [f"{edge:,.12g}" for edge in edges]
    inner = [f"over {low}, up to {high}" for low, high in pairwise(texts)]
    names = [f"up to {texts[0]}", *inner, f"over {texts[-1]}", MISSING]
    return Groups(
        names, np.where(known, np.searchsorted(edges, values), len(names) - 1).astype("u1")
    )


def _categories(words: cells.Text, codes: Rows) -> Groups:
    keys = np.array(cells.category_keys(words), dtype=object)
    distinct, first, merged = np.unique(keys, return_index=True, return_inverse=True)
    counts = np.bincount(merged[codes], minlength=len(distinct))
    counts[distinct == ""] = 0
    common = np.argsort(-counts, kind="stable")[:_MOST_GROUPS]
    common = np.sort(common[counts[common] >= FEWEST_ROWS])
    names = [word.strip() for word in words.take(first[common]).to_pylist()]
    if names and (numbers := read_numbers(words.take(first[common]))).valid.all():
        order = np.argsort(numbers.values("."), kind="stable")
        common, names = common[order], [names[index] for index in order]
    places = np.where(distinct == "", len(names) + 1, len(names))
    places[common] = np.arange(len(names))
    return Groups([*names, OTHER, MISSING], places[merged[codes]].astype(np.uint8))
