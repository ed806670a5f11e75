"""Checks of a target: doubtful readings, rare classes, and target leakage."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Column, Floats, Rows
from flwr_vfl.data.labels.target import Target
from flwr_vfl.data.names import listing, quote
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.codes import are_codes, names_a_quantity
from flwr_vfl.data.values.numbers import read_numbers
from flwr_vfl.data.values.placeholders import find_placeholders, spell
from flwr_vfl.data.values.spellings import near_duplicates
from flwr_vfl.errors import InputError

_RARE = 10
_DOMINANT = 0.95
# A column leaks the target if it alone removes this share of the error of random guessing.
_TELLING = 0.98
_SAMPLE = 20_000


def reading_notes(target: Target, values: NDArray[Any], *, is_inferred: bool) -> Iterator[str]:
    """Yield a note on each way in which the target may have been read otherwise than meant."""
    name = target.columns[0]
    if target.kind == "regression":
        if is_inferred and are_codes(name, values[:, 0]):
            yield (
                f"The target '{name}' is read as a quantity. If its values are codes of classes, "
                'set task = "multiclass".'
            )
        for column, series in zip(target.columns, values.T, strict=True):
            if codes := [code for code in find_placeholders(series) if code]:
                yield (
                    f"The target '{column}' repeats {spell(codes)}, far from its other values. If "
                    "that stands for no value, list it under 'placeholders'."
                )
        return
    if read_numbers(pa.array(target.classes)).valid.all():
        counts = np.bincount(values)
        # Numbered classes tend to be equally common. Counts and grades thin out at their ends.
        is_graded = names_a_quantity(name) or 2 * counts.min() < counts.max()
        if is_inferred and target.kind == "multiclass" and is_graded:
            yield (
                f"The target '{name}' is read as {len(counts)} classes without an order. If it is "
                'a count or a grade, set task = "regression".'
            )
        return
    for first, *rest in near_duplicates(target.classes)[:5]:
        merges = ", ".join(f"{json.dumps(label)} = {json.dumps(first)}" for label in rest)
        yield (
            f"The labels {listing([first, *rest])} differ only in punctuation or letter width, and "
            f"are read as different classes. If they are one, set merge_labels = {{ {merges} }}."
        )


def check_varies(target: Target, values: NDArray[Any], rows: str) -> None:
    """Refuse `values` that are all the same. `rows` says which rows they are of."""
    if len(values) and (values == values[0]).all():
        same = f"one class, {quote(target.classes[values[0]])}" if target.classes else "one value"
        raise InputError(
            f"The target '{target.columns[0]}' has only {same}, in the {len(values):,} {rows}, so "
            "there is nothing to learn. Add other rows, and check that ids are written alike."
        )


def class_notes(target: Target, values: NDArray[Any]) -> list[str]:
    """Warn of classes too rare to learn or to score, and of one class that dominates."""
    if target.kind == "regression":
        return []
    counts = np.bincount(values, minlength=len(target.classes))
    notes = []
    if rare := [name for name, count in zip(target.classes, counts, strict=True) if count < _RARE]:
        notes.append(
            f"Rare classes, with fewer than {_RARE} usable rows each: {listing(rare)}. They will "
            "hardly be learnt or scored. Check their spelling, or merge them."
        )
    if counts.max() >= _DOMINANT * len(values):
        notes.append(
            f"The classes are imbalanced: {counts.max() / len(values):.1%} of the rows are "
            f"{quote(target.classes[counts.argmax()])}. Judge the model by AUC, not accuracy."
        )
    return notes


def leak_notes(features: Table, target: Target, values: NDArray[Any], skip: set[str]) -> list[str]:
    """Warn of each column, other than those in `skip`, that predicts the target on its own."""
    if len(values) < 2 * _RARE:
        return []
    rows = np.arange(0, len(values), -(-len(values) // _SAMPLE))
    return [
        f"Column '{name}' gives the target away: it predicts it almost perfectly on its own. If "
        f'it is not known at prediction time, set columns = {{ "{name}" = "ignore" }}.'
        for name, column in features.columns.items()
        if name not in skip and _tells(cells.take(column, rows), target, values[rows])
    ]


def _tells(column: Column, target: Target, values: NDArray[Any]) -> bool:
    """Tell whether each row's neighbour, in the column's order, predicts the row's target.

    No row is used to predict itself, so a column of unique values does no better than chance.
    """
    order = _order(column)
    ordered = values[order]
    if target.kind == "regression":
        ranks = np.column_stack([_ranks(series) for series in ordered.T])
        error, blind = (np.diff(ranks, axis=0) ** 2).mean(axis=0), 2 * ranks.var(axis=0)
        return bool((error < (1 - _TELLING) * blind).any())
    counts = np.bincount(ordered)
    blind = len(ordered) * (1 - ((counts / len(ordered)) ** 2).sum())
    # Even a copy of the target changes value once between each class and the next.
    changes = (np.diff(ordered) != 0).sum() - (np.count_nonzero(counts) - 1)
    return bool(blind >= _RARE and changes <= (1 - _TELLING) * blind)


def _order(column: Column) -> Rows:
    if not isinstance(column, np.ndarray):
        words, codes = cells.distinct(column)
        numbers = read_numbers(words).values(".")
        # Words are put in an arbitrary order, so that the order of the file plays no part.
        places = np.random.default_rng(1).permutation(len(words))
        column = (numbers if np.isnan(numbers).mean() < 0.5 else places)[codes]
    # Ties are shuffled, because ids, and so the rows, may be in the order of the target.
    return np.lexsort((np.random.default_rng(0).permutation(len(column)), column))


def _ranks(values: Floats) -> Floats:
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / 2.0
