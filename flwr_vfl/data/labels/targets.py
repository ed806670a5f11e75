"""Reading the target: the task, the classes and each labelled row's value."""

import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Floats, Mask, Rows
from flwr_vfl.data.labels.target import Target
from flwr_vfl.data.labels.target_checks import reading_notes
from flwr_vfl.data.names import listing, quote
from flwr_vfl.data.options import LabelOptions
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.conventions import Conventions
from flwr_vfl.data.values.numbers import read_numbers
from flwr_vfl.data.values.parsing import Parser
from flwr_vfl.data.values.units import find_units, without_units
from flwr_vfl.errors import InputError

# Whole numbers with at most this many values are taken for classes.
_FEW_VALUES = 20
_JOINT = re.compile(r"(?<=[^\W\d_])[-_](?=[^\W\d_])")


def is_labelled(table: Table, name: str) -> Mask:
    """Tell which rows have a value in the column `name`. Among words, ``none`` is a class."""
    column = table.columns[name]
    if isinstance(column, np.ndarray):
        return ~np.isnan(column)
    words, codes = cells.distinct(column)
    missing = cells.is_missing(words)
    rest = words.filter(~missing)
    truths = {cells.BOOLEANS.get(key) for key in cells.category_keys(rest[:100])}
    if truths != {0.0, 1.0} and not read_numbers(rest).valid.all():
        missing = cells.is_missing(words, (*cells.CERTAIN_MISSING, "?"))
    return ~missing[codes]


def read_target(
    table: Table, names: list[str], rows: Rows, options: LabelOptions
) -> tuple[Target, NDArray[Any]]:
    """Return the target, and its value in each of the labelled `rows`."""
    bare, task = table, "regression" if len(names) > 1 else options.task
    for name in names:
        # Several units cannot be compared, so they stay on, to be refused.
        units = find_units(table.columns[name].take(rows))
        bare = without_units(bare, name, units if len(units) == 1 else ())[0]
    if len(names) > 1:
        _check_several(bare, names, rows, options)
    values: NDArray[Any]
    if task == "regression" or (task == "auto" and _is_quantity(bare, names[0], rows)):
        values = np.column_stack([_quantities(bare, name, rows) for name in names])
        target = Target("regression", tuple(names))
    else:
        target, values = _classes(table, names[0], rows, options)
    if options.merge_labels and target.kind == "regression":
        raise InputError(f"{table.name}: 'merge_labels' needs a target with classes. Remove it.")
    for note in reading_notes(target, values, is_inferred=task == "auto"):
        table.note(note)
    if options.positive is not None and target.kind != "binary":
        raise InputError(
            f"{table.name}: 'positive' needs a target with two classes, and '{names[0]}' is a "
            f"{target.kind} target. Remove the option."
        )
    return target, values


def _check_several(table: Table, names: list[str], rows: Rows, options: LabelOptions) -> None:
    """Refuse several targets unless they are quantities."""
    words = [cells.distinct(table.columns[name].take(rows))[0] for name in names]
    has_words = any(read_numbers(own).valid.mean() <= 0.5 for own in words)
    are_flags = options.task == "auto" and all(len(own) <= 2 < len(rows) for own in words)
    if has_words or are_flags or options.task not in ("auto", "regression"):
        others = ", ".join(f'"{name}" = "ignore"' for name in names[1:])
        raise InputError(
            f"{table.name}: only a regression can have several targets. Train a model for each of "
            f'{listing(names)}, such as with target = "{names[0]}" and columns = {{ {others} }}, '
            "which keeps the others from being features."
        )


def _is_quantity(table: Table, name: str, rows: Rows) -> bool:
    words, codes = cells.distinct(table.columns[name].take(rows))
    numbers = read_numbers(words).values(".")
    values = np.unique(numbers[~np.isnan(numbers)])
    if np.isnan(numbers).any():
        # A stray word or a second unit among measurements is reported, and makes no classes.
        return (len(values) > _FEW_VALUES and np.isnan(numbers[codes]).mean() < 0.5) or (
            len(words) > _FEW_VALUES and len(find_units(words)) > 1
        )
    if len(values) <= 2:
        return False
    if (values != np.floor(values)).any():
        return True
    if len(values) <= _FEW_VALUES:
        return len(values) > len(rows) / 2
    # Codes 0 to K-1 of similar frequency are classes. Counts and ages thin out at their ends.
    counts = np.bincount(codes)
    coded = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    if coded and counts.min() >= max(5, 0.8 * counts.max()):
        return False
    if coded and 2 * len(values) < len(rows):
        table.note(
            f"The target '{name}' is read as a quantity. If its {len(values):,} values are "
            'classes, set task = "multiclass".'
        )
    return True


def _quantities(table: Table, name: str, rows: Rows) -> Floats:
    parser = Parser.fit("number", Conventions(table, rows), name)
    values = parser.parse(table, name, rows)
    if stray := parser.strays(table, name, values, rows):
        raise InputError(
            f"{table.name}: {stray}. A regression target must be numbers in one unit: correct "
            'the cell or empty it, or set task = "multiclass" if these are classes.'
        )
    if not np.isfinite(values).all():
        raise InputError(
            f"{table.name}: the target '{name}' is not a finite number on "
            f"{table.place(rows[np.isfinite(values).argmin()])}. Correct the cell or empty it."
        )
    if values.min() == values.max():
        raise InputError(
            f"{table.name}: the target '{name}' is {values[0]:g} in every labelled row, so there "
            "is nothing to learn. Check the column's name and its values."
        )
    return values


def _classes(
    table: Table, name: str, rows: Rows, options: LabelOptions
) -> tuple[Target, NDArray[np.int64]]:
    text, codes = cells.distinct(table.columns[name].take(rows))
    text = _merged(text, table, name, options.merge_labels)
    keys = class_keys(text)
    spellings: dict[str, Counter[str]] = {}
    for key, word, count in zip(keys, text.to_pylist(), np.bincount(codes), strict=True):
        spellings.setdefault(key, Counter())[word.strip()] += int(count)
    order = sorted(spellings)
    numbers = read_numbers(pa.array(order)).values(".")
    if not np.isnan(numbers).any():
        order = [order[index] for index in np.argsort(numbers, kind="stable")]
    shown = {key: min(seen, key=lambda w: (-seen[w], w)) for key, seen in spellings.items()}
    _check_classes(table, name, [shown[key] for key in order], len(rows), options)
    for key in [key for key in order if len(spellings[key]) > 1][:5]:
        table.note(f"The labels {listing(sorted(spellings[key]))} are read as one class.")
    binary = len(order) == 2 and options.task != "multiclass"
    if binary and options.positive is not None:
        positive = _find_positive(table, name, options.positive, shown)
        order.sort(key=lambda key: key == positive)
    index = {key: position for position, key in enumerate(order)}
    target = Target("binary" if binary else "multiclass", (name,), tuple(shown[k] for k in order))
    return target, np.array([index[key] for key in keys], np.int64)[codes]


def _merged(text: cells.Text, table: Table, name: str, merges: dict[str, str]) -> cells.Text:
    words = [word.strip() for word in text.to_pylist()]
    for label in merges.keys() - set(words):
        raise InputError(
            f"{table.name}: 'merge_labels' names {quote(label)}, which does not occur in '{name}'. "
            f"Choose from {listing(sorted(words))}."
        )
    return pa.array([merges.get(word, word) for word in words], text.type)


def class_keys(text: cells.Text) -> list[str]:
    """Return each cell's class. Letter width, a final stop or a hyphen for a space is no other."""
    words = [unicodedata.normalize("NFKC", word).strip() for word in text.to_pylist()]
    words = [_JOINT.sub(" ", re.sub(r"(?<=\w)[.。]$", "", word)) for word in words]
    keys = cells.category_keys(pa.array(words, pa.string()))
    # Single letters keep their case: a letter recogniser has both "a" and "A".
    letters = sum(len(word) == 1 and word.isalpha() for word in words) > 4
    return [
        word if letters and word.isalpha() and len(word) == 1 else key or word.casefold()
        for key, word in zip(keys, words, strict=True)
    ]


def _check_classes(
    table: Table, name: str, classes: list[str], count: int, options: LabelOptions
) -> None:
    start = f"{table.name}: the target '{name}' has"
    if len(classes) == 1:
        raise InputError(
            f"{start} only one class, {quote(classes[0])}, so there is nothing to learn. Add "
            "rows of another class, or check the column's name."
        )
    if options.task == "binary" and len(classes) > 2:
        raise InputError(
            f"{start} {len(classes):,} classes ({listing(classes)}), not two. Correct the labels, "
            'or set task = "multiclass".'
        )
    if options.task == "auto" and len(classes) > max(_FEW_VALUES, count / 2):
        raise InputError(
            f"{start} {len(classes):,} different values in {count:,} rows, such as "
            f"{listing(classes[:3])}, so it looks like an id or free text. Check the column's "
            'name, or set task = "multiclass".'
        )


def _find_positive(table: Table, name: str, wanted: str, shown: dict[str, str]) -> str:
    key = class_keys(pa.array([wanted]))[0]
    if key in shown:
        return key
    # TOML's `true` and the number 1 also name "yes".
    same = [k for k in shown if cells.BOOLEANS.get(k, -1) == cells.BOOLEANS.get(key, -2)]
    if len(same) == 1:
        return same[0]
    raise InputError(
        f"{table.name}: the positive class {quote(wanted)} does not occur in '{name}'. "
        f"Choose from {listing(sorted(shown.values()))}."
    )
