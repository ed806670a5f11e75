"""Checks of a target: doubtful readings, rare classes, leakage, and a person's several rows."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Column, Rows
from flwr_vfl.data.labels.target import Target
from flwr_vfl.data.names import fold, listing, quote
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.numbers import read_numbers
from flwr_vfl.data.values.repeats import find_repeats
from flwr_vfl.errors import InputError

_RARE = 10
_DOMINANT = 0.95
# A column leaks the target if it alone removes this share of the error of random guessing.
_TELLING = 0.98
_SAMPLE = 20_000
_PERSON = re.compile(r"(patient|person|customer|client|user|member|subject)_?(id|no|nr|number)?")


def reading_notes(target: Target, values: NDArray[Any], *, is_inferred: bool) -> Iterator[str]:
    """Yield a note on each way in which the target may have been read otherwise than meant."""
    if target.kind == "regression":
        for column, series in zip(target.columns, values.T, strict=True):
            distinct, _, _, far, are_codes = find_repeats(series)
            if codes := [f"{code:.15g}" for code in distinct[far] if code]:
                yield (
                    f"The target '{column}' repeats {', '.join(codes[:8])}, far from its other "
                    "values. If that stands for no value, list it under 'placeholders'."
                )
            elif is_inferred and are_codes:
                yield (
                    f"The target '{column}' is read as a quantity. If its values are codes of "
                    'classes, set task = "multiclass".'
                )
    elif read_numbers(pa.array(target.classes)).valid.all():
        counts = np.bincount(values)
        # Numbered classes tend to be equally common. Counts and grades thin out at their ends.
        if is_inferred and target.kind == "multiclass" and 2 * counts.min() < counts.max():
            yield (
                f"The target '{target.columns[0]}' is read as {len(counts)} classes without an "
                'order. If it is a count or a grade, set task = "regression".'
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
        if name not in skip and _tells(column.take(rows), target, values[rows])
    ]


def person_notes(columns: dict[str, Column], target: Target, values: NDArray[Any]) -> list[str]:
    """Warn of a column whose many values recur, and either name people or share their target."""
    rows = np.random.default_rng(0).permutation(len(values))[:_SAMPLE]
    for name in sorted(columns, key=lambda name: not _PERSON.fullmatch(fold(name))):
        column = columns[name].take(rows)
        order = _order(column)
        same = np.diff(cells.distinct(column)[1][order]) == 0
        if same.sum() < 2 * _RARE or (~same).sum() < max(2 * _RARE, len(rows) / 100):
            continue
        errors = _errors(target, values[rows[order]]).sum(1)
        # A measurement that predicts the target does so from one of its values to the next, too.
        expected = errors[~same].mean() * same.sum()
        if _PERSON.fullmatch(fold(name)) or errors[same].sum() < expected / 2 - 2 * _RARE:
            return [
                f"Several rows share each value of '{name}'. If they are of one person or thing, "
                f'set group = "{name}". Otherwise the scores are too good for new ones.'
            ]
    return []


def _tells(column: Column, target: Target, values: NDArray[Any]) -> bool:
    """Tell whether each row's neighbour, in the column's order, predicts the row's target.

    No row is used to predict itself, so a column of unique values does no better than chance.
    """
    errors = _errors(target, values[_order(column)])
    if target.kind == "regression":
        return bool((errors.mean(0) < 1 - _TELLING).any())
    counts = np.bincount(values)
    blind = len(values) * (1 - ((counts / len(values)) ** 2).sum())
    # Even a copy of the target changes value once between each class and the next.
    changes = errors.sum() - (np.count_nonzero(counts) - 1)
    return bool(blind >= _RARE and changes <= (1 - _TELLING) * blind)


def _errors(target: Target, values: NDArray[Any]) -> Any:
    """Return ``[rows - 1, targets]``: how each row differs from the next. Random ranks do by 1."""
    if target.kind != "regression":
        return (np.diff(values) != 0)[:, None]
    # Twice the rank, in which equal values share their mean rank.
    ranks = np.column_stack(
        [sum(np.searchsorted(np.sort(v), v, side) for side in ("left", "right")) for v in values.T]
    )
    return np.diff(ranks, axis=0) ** 2 / np.maximum(2 * ranks.var(axis=0), 1)


def _order(column: Column) -> Rows:
    if not isinstance(column, np.ndarray):
        words, codes = cells.distinct(column)
        numbers = read_numbers(words).values(".")
        # Words are put in an arbitrary order, so that the order of the file plays no part.
        places = np.random.default_rng(1).permutation(len(words))
        column = (numbers if np.isnan(numbers).mean() < 0.5 else places)[codes]
    # Ties are shuffled, because ids, and so the rows, may be in the order of the target.
    return np.lexsort((np.random.default_rng(0).permutation(len(column)), column))
