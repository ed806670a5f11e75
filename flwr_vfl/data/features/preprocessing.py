"""Turning a table into the features a bottom model reads, fitted on the training rows alone."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import TypeAdapter

from flwr_vfl.data.cells import Rows
from flwr_vfl.data.features.array_encoders import ImageEncoder, MatrixEncoder
from flwr_vfl.data.features.inference import ColumnEncoder, decide
from flwr_vfl.data.features.layout import Column
from flwr_vfl.data.names import Names, fold, listing
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.conventions import Conventions
from flwr_vfl.data.values.parsing import Parser
from flwr_vfl.errors import InputError
from flwr_vfl.kinds.arrays import RawEncoder
from flwr_vfl.kinds.sources import Source, fit_source

_FORMAT = 2


class NoFeaturesError(InputError):
    """A table has no column that a model could learn from."""


@dataclass(eq=False, repr=False)
class Preprocessor:
    """What one side learnt about its columns. Make one with `fit` or `from_state`.

    `notes` are for the owner: columns that were left out, stray words and the like.
    """

    format: int = _FORMAT
    columns: list[tuple[str, ColumnEncoder]] = field(default_factory=list)
    array: MatrixEncoder | ImageEncoder | RawEncoder | None = None
    description: list[tuple[str, str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    source: Source | None = None

    @classmethod
    def fit(cls, table: Table, rows: Rows, options: ReadOptions) -> Self:
        """Fit an encoder to each column's `rows`. Raise `NoFeaturesError` if none is usable."""
        rows = np.sort(np.asarray(rows, np.intp))
        if not table.has_features:
            raise NoFeaturesError(f"{table.name}: it has ids but no features. Add a column.")
        if not len(rows):
            raise InputError(
                f"{table.name}: none of its rows is a training row. Check that its ids are those "
                "of the labels."
            )
        fitted, names = (
            cls(),
            Names((table.events.log if table.events else table).column_names, table.name),
        )
        if isinstance(options.placeholders, dict):
            _by_column(options.placeholders, "placeholders", names, options)
        kinds = _by_column(options.columns, "columns", names, options)
        if (source := fit_source(table, rows, kinds, options)) is not None:
            plain = source.plain(table.take(rows))
            inner = cls.fit(plain, np.arange(len(rows)), source.options(plain))
            return replace(
                inner, source=source, description=source.describe(inner.description), notes=[]
            )
        if table.array is not None:
            if kinds.get("x") == "raw":
                fitted.array = RawEncoder.fit(table.array)
                fitted.description = [("x", "raw", " x ".join(map(str, fitted.shape)))]
            elif table.array.ndim == 2:
                codes = Parser("number").placeholders(options, "x", table.name)
                fitted.array = MatrixEncoder.fit(table.array, rows, codes)
                fitted.description = [("x", "number", f"{table.array.shape[1]:,} columns")]
            else:
                fitted.array = ImageEncoder.fit(table.array, rows)
                fitted.description = [("x", "image", " x ".join(map(str, fitted.shape)))]
            return fitted
        file = Conventions(table, rows)
        for name in table.columns:
            encoder, remark, warning = decide(file, name, kinds.get(name), options)
            fitted.description.append((name, encoder.kind if encoder else "ignore", remark))
            fitted.columns += [(name, encoder)] if encoder else []
            fitted.notes += [warning] if warning else []
        if not fitted.columns:
            why = " ".join(fitted.notes[:5]) or "Every column is set to 'ignore'."
            raise NoFeaturesError(
                f"{table.name}: no column is usable in its {len(rows):,} training rows. {why} "
                "Add a column whose values differ from row to row."
            )
        return fitted

    @property
    def is_first_layout(self) -> bool:
        """Whether it was stored by a release whose numbers have a quantity or a flag, not both."""
        return self.format == 1

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row's features: [D], or [C, H, W] for images."""
        return (self.layout[-1].stop,) if self.array is None else self.array.shape

    @property
    def feature_names(self) -> list[str]:
        """The source column of each feature, in the order of the flattened features."""
        if self.array is not None:
            return self.array.feature_names
        return [column.name for column in self.layout for _ in range(column.start, column.stop)]

    @cached_property
    def layout(self) -> list[Column]:
        """Each column that is used, with the place of its features. An array's count one by one."""
        if self.array is not None:
            repeated = self.array.scaled_repeats() if isinstance(self.array, MatrixEncoder) else {}
            places = range(math.prod(self.shape))
            return [Column(f"x[{i}]", i, i + 1, repeated=repeated.get(i, ())) for i in places]
        layout: list[Column] = []
        for name, encoder in self.columns:
            layout.append(encoder.place(name, layout[-1].stop if layout else 0))
        return layout

    def describe(self) -> list[tuple[str, str, str]]:
        """Return each column's name, kind and a remark. Kind ``ignore`` means left out."""
        return list(self.description)

    def transform(self, table: Table) -> NDArray[np.float32]:
        """Return features of shape [len(table), *shape]."""
        table = self.source.plain(table) if self.source else table
        if self.array is not None:
            return self.array.encode(_array_of(table, self.array))
        out = np.zeros((len(table), *self.shape), np.float32)
        for (name, encoder), column in zip(self._find_columns(table), self.layout, strict=True):
            encoder.encode(table, name, out[:, column.start : column.stop])
        return out

    def check(self, table: Table) -> None:
        """Refuse rows to score if a column has become unreadable, or lies mostly far from training.

        A few such values only get a note in ``table.notes``.
        """
        if self.source is not None:
            self.source.check(table)
        elif self.array is not None:
            self.array.check(table, _array_of(table, self.array))
        for name, encoder in () if self.source else self._find_columns(table):
            encoder.check(table, name)

    def restore_image(self, x: ArrayLike) -> NDArray[np.float32]:
        """Undo `transform` for images of shape [..., C, H, W], onto the range 0 to 1."""
        if not isinstance(self.array, ImageEncoder):
            raise ValueError("This preprocessor was not fitted to images.")
        return self.array.restore(np.asarray(x))

    def state(self) -> dict[str, Any]:
        """Return everything as JSON values. It holds statistics and categories, so is private."""
        return dict(_STORED.dump_python(self, mode="json"))

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Preprocessor":
        """Undo `state`. What an earlier format lacks has a default that reads as it did."""
        if state.get("format") not in (1, _FORMAT):
            raise InputError(
                "The saved preprocessing comes from another version of flwr-vfl. Use that "
                "version, or train again."
            )
        return _STORED.validate_python(state)

    def _find_columns(self, table: Table) -> list[tuple[str, ColumnEncoder]]:
        """Return the encoders, each with the table's spelling of its column."""
        # A column that training knew under its exact name cannot stand in for another.
        known = {name for name, _, _ in self.description}
        spare = Names((name for name in table.columns if name not in known), table.name)
        found = {n: n if n in table.columns else spare.find(n) for n, _ in self.columns}
        if absent := [name for name, spelling in found.items() if spelling is None]:
            hint = spare.hint(absent[0])
            raise InputError(
                f"{table.name}: the model was trained with the column{'s' * (len(absent) > 1)} "
                f"{listing(absent)}, missing here. "
                + (hint if hint.endswith("?") else "Export the same columns as for training.")
                + f' For a renamed one, set rename = {{ "NEW NAME" = "{absent[0]}" }}.'
            )
        return [(found[name] or name, encoder) for name, encoder in self.columns]


_STORED = TypeAdapter(Preprocessor)


def _array_of(table: Table, encoder: MatrixEncoder | ImageEncoder | RawEncoder) -> NDArray[Any]:
    if table.array is None or not encoder.accepts(table.array):
        found = "no array" if table.array is None else f"shape {table.array.shape[1:]}"
        raise InputError(
            f"{table.name}: the model was trained on an array with rows of shape "
            f"{encoder.input_shape}, and this has {found}. Give the same features."
        )
    return table.array


def _by_column(entries: dict[str, Any], key: str, names: Names, options: ReadOptions) -> Any:
    """Return the option `key` under the table's spellings, less the id and other such columns."""
    roles, wanted = (
        set(map(fold, (*options.verbatim_columns, options.time or ""))),
        f"column to match the '{key}' entry",
    )
    return {names.require(n, wanted): entry for n, entry in entries.items() if fold(n) not in roles}
