"""Turning a table into the features a bottom model reads, fitted on the training rows alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flwr_vfl.data.cells import Rows
from flwr_vfl.data.features.array_encoders import (
    ArrayEncoder,
    ImageEncoder,
    MatrixEncoder,
    array_encoder_from_state,
)
from flwr_vfl.data.features.encoders import ColumnEncoder, ValueEncoder, encoder_from_state
from flwr_vfl.data.features.inference import decide
from flwr_vfl.data.features.layout import Column
from flwr_vfl.data.names import Names, fold, listing
from flwr_vfl.data.options import ColumnKind, ReadOptions
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.conventions import Conventions
from flwr_vfl.data.values.parsing import Parser
from flwr_vfl.data.values.placeholders import read_codes, spell
from flwr_vfl.errors import InputError

_FORMAT = 1


class NoFeaturesError(InputError):
    """A table has no column that a model could learn from."""


@dataclass(eq=False, repr=False)
class Preprocessor:
    """What one side learnt about its columns. Make one with `fit` or `from_state`.

    Attributes
    ----------
    notes : list of str
        What the owner should know: columns that were left out, stray words and the like.
    """

    _columns: dict[str, ColumnEncoder] = field(default_factory=dict)
    _array: ArrayEncoder | None = None
    _description: list[tuple[str, str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def fit(cls, table: Table, rows: Rows, options: ReadOptions, *, format_1: bool = False) -> Self:
        """Choose and fit an encoder for each column, looking only at `rows`.

        `format_1` repeats a fit that a checkpoint of that format relies on: without placeholders.

        Raises
        ------
        NoFeaturesError
            If no column is usable.
        """
        rows = np.sort(np.asarray(rows, np.intp))
        if not table.has_features:
            raise NoFeaturesError(f"{table.name}: it has ids but no features. Add a column.")
        if not len(rows):
            raise InputError(
                f"{table.name}: none of its rows is a training row. Check that its ids are those "
                "of the labels."
            )
        fitted = cls()
        if table.array is not None:
            fitted._fit_array(table.array, rows, _declared(table, options)["x"], table.name)
            return fitted
        kinds, training = _chosen_kinds(table, options), Conventions(table, rows)
        for name, codes in _declared(table, options).items():
            decision = decide(training, name, kinds.get(name), None if format_1 else codes, options)
            kind = "ignore" if decision.encoder is None else decision.encoder.kind
            fitted._description.append((name, kind, decision.remark))
            if decision.encoder is not None:
                fitted._columns[name] = decision.encoder
            if decision.warning:
                fitted.notes.append(decision.warning)
        if not fitted._columns:
            why = " ".join(fitted.notes[:5]) or "Every column is set to 'ignore'."
            raise NoFeaturesError(
                f"{table.name}: no column is usable in its {len(rows):,} training rows. {why} "
                "Add a column whose values differ from row to row."
            )
        return fitted

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row's features: [D], or [C, H, W] for images."""
        if self._array is not None:
            return self._array.shape
        return (sum(encoder.width for encoder in self._columns.values()),)

    @property
    def feature_names(self) -> list[str]:
        """The source column of each feature, in the order of the flattened features."""
        if self._array is not None:
            return self._array.feature_names
        return [name for name, encoder in self._columns.items() for _ in range(encoder.width)]

    @property
    def layout(self) -> list[Column]:
        """Each column that is used, with the place of its features. An array's count one by one."""
        if self._array is not None:
            return [Column(f"x[{i}]", i, i + 1) for i in range(math.prod(self.shape))]
        columns, start = [], 0
        for name, encoder in self._columns.items():
            stop = start + encoder.width
            if isinstance(encoder, ValueEncoder):
                flags = len(encoder.placeholders) + encoder.flags_missing
                columns.append(Column(name, start, stop, flags=flags))
            else:
                columns.append(Column(name, start, stop, is_category=True))
            start = stop
        return columns

    def describe(self) -> list[tuple[str, str, str]]:
        """Return each column's name, kind and a remark. Kind ``ignore`` means left out."""
        return list(self._description)

    def transform(self, table: Table) -> NDArray[np.float32]:
        """Return features of shape [len(table), *shape]. Warnings go to ``table.notes``."""
        if self._array is not None:
            if table.array is None or not self._array.accepts(table.array):
                found = "no array" if table.array is None else f"shape {table.array.shape[1:]}"
                raise InputError(
                    f"{table.name}: the model was trained on an array with rows of shape "
                    f"{self._array.input_shape}, and this has {found}. Give the same features."
                )
            return self._array.encode(table.array)
        out = np.zeros((len(table), *self.shape), np.float32)
        start = 0
        for name, encoder in zip(self._find_columns(table), self._columns.values(), strict=True):
            encoder.encode(table, name, out[:, start : start + encoder.width])
            start += encoder.width
        return out

    def restore_image(self, x: ArrayLike) -> NDArray[np.float32]:
        """Undo `transform` for images of shape [..., C, H, W], onto the range 0 to 1."""
        if not isinstance(self._array, ImageEncoder):
            raise ValueError("This preprocessor was not fitted to images.")
        return self._array.restore(np.asarray(x))

    def state(self) -> dict[str, Any]:
        """Return everything as JSON values. It holds statistics and categories, so is private."""
        return {
            "format": _FORMAT,
            "columns": [[name, encoder.state()] for name, encoder in self._columns.items()],
            "array": None if self._array is None else self._array.state(),
            "description": [list(entry) for entry in self._description],
            "notes": list(self.notes),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Undo `state`."""
        if state.get("format") != _FORMAT:
            raise InputError(
                "The saved preprocessing comes from another version of flwr-vfl. Use that "
                "version, or train again."
            )
        return cls(
            {name: encoder_from_state(saved) for name, saved in state["columns"]},
            None if state["array"] is None else array_encoder_from_state(state["array"]),
            [(name, kind, remark) for name, kind, remark in state["description"]],
            list(state["notes"]),
        )

    def _fit_array(
        self, array: NDArray[Any], rows: Rows, declared: Sequence[str], name: str
    ) -> None:
        if array.ndim == 2:
            codes = read_codes(declared, Parser("number"), name)
            matrix = self._array = MatrixEncoder.fit(array, rows, codes)
            if found := [(i, code) for i, code in matrix.placeholders if code not in codes]:
                self.notes.append(
                    f"{len({i for i, _ in found}):,} column(s) repeat a value that is far from all "
                    f"others, such as {spell([found[0][1]])} in x[{found[0][0]}]: read as missing, "
                    "with a flag of its own. Declare such codes under 'placeholders'."
                )
            self._description = [("x", "number", f"{array.shape[1]:,} columns")]
        else:
            self._array = ImageEncoder.fit(array, rows)
            self._description = [("x", "image", " x ".join(map(str, self._array.shape)))]

    def _find_columns(self, table: Table) -> list[str]:
        """Return the table's spelling of each column that was used at training."""
        # A column that training knew under its exact name cannot stand in for another.
        known = {name for name, _, _ in self._description}
        spare = Names((name for name in table.columns if name not in known), table.name)
        found = {n: n if n in table.columns else spare.find(n) for n in self._columns}
        if absent := [name for name, spelling in found.items() if spelling is None]:
            hint = spare.hint(absent[0])
            raise InputError(
                f"{table.name}: the model was trained with the column{'s' * (len(absent) > 1)} "
                f"{listing(absent)}, missing here. "
                + (hint if hint.endswith("?") else "Export the same columns as for training.")
            )
        return [spelling for spelling in found.values() if spelling is not None]


def _declared(table: Table, options: ReadOptions) -> dict[str, Sequence[str]]:
    """Return the placeholders that the options declare for each column."""
    if not isinstance(options.placeholders, dict):
        return dict.fromkeys(table.column_names, options.placeholders)
    names, roles = Names(table.column_names, table.name), set(map(fold, options.verbatim_columns))
    return dict.fromkeys(table.column_names, ()) | {
        names.require(name, "column to match the 'placeholders' entry"): codes
        for name, codes in options.placeholders.items()
        if fold(name) not in roles
    }


def _chosen_kinds(table: Table, options: ReadOptions) -> dict[str, ColumnKind]:
    names = Names(table.columns, table.name)
    other_roles = {fold(name) for name in options.verbatim_columns}
    return {
        names.require(name, "column to match the 'columns' entry"): kind
        for name, kind in options.columns.items()
        if fold(name) not in other_roles
    }
