"""One side's rows as they were read, before any decision about what the columns mean."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Column, Rows, Text
from flwr_vfl.data.names import quote
from flwr_vfl.data.options import DateOrder, DecimalMark, ReadOptions

if TYPE_CHECKING:
    from flwr_vfl.kinds.events import Events


@dataclass(eq=False, repr=False)
class Table:
    """Rows with unique ids, and named `columns`, one `array`, or a log's `events`.

    `written_ids` differ from `ids` only under ``normalize_ids``. `lines` says where each row is in
    the source, counted in `unit`. A text file's `separator` hints at its decimal mark, and its
    encoding is guessed if it is not UTF-8 and neither a BOM nor the options name it. `decimal` and
    `date_order` are those of `options`. Messages call the source `name`. `notes` are for its owner.
    """

    name: str
    ids: NDArray[np.object_]
    written_ids: NDArray[np.object_]
    lines: Rows
    unit: str = "row"
    columns: dict[str, Column] = field(default_factory=dict)
    array: NDArray[Any] | None = None
    separator: str = ""
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    guessed_encoding: bool = False
    notes: list[str] = field(default_factory=list)
    events: "Events | None" = None
    options: ReadOptions = field(default_factory=ReadOptions)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Table({self.name!r}, {len(self):,} rows)"

    @property
    def column_names(self) -> list[str]:
        """The columns other than the id. An array is the single column ``x``."""
        return list(self.columns) if self.array is None else ["x"]

    @property
    def has_features(self) -> bool:
        """Whether there is anything besides ids."""
        return bool(self.column_names or self.events)

    def place(self, row: int) -> str:
        """Say where `row` is in the source, as in ``line 12``."""
        return f"{self.unit} {self.lines[row]}"

    def cell(self, name: str, row: int) -> str:
        """Quote a cell with its place, as in ``'x' in column 'v' on line 12``."""
        if name not in self.columns:
            return f"{name} on {self.place(row)}"
        text = cells.as_text(self.columns[name][row : row + 1])[0].as_py()
        return f"{quote(text)} in column '{name}' on {self.place(row)}"

    def note(self, text: str) -> None:
        """Add a note, unless it is there already."""
        if text not in self.notes:
            self.notes.append(text)

    def take(self, rows: Rows) -> Self:
        """Return a table of `rows`, in that order."""
        rows = np.asarray(rows, np.intp)
        ids = self.ids[rows]
        return replace(
            self,
            ids=ids,
            written_ids=ids if self.written_ids is self.ids else self.written_ids[rows],
            lines=self.lines[rows],
            columns={name: column.take(rows) for name, column in self.columns.items()},
            array=None if self.array is None else self.array[rows],
            events=self.events and self.events.take(rows),
            notes=list(self.notes),
        )

    def sample(self, most: int, rows: Rows | None = None) -> Self:
        """Return at `most` so many of `rows`, or of all rows, spread evenly."""
        rows = np.arange(len(self)) if rows is None else rows
        return self.take(rows[:: 1 + len(rows) // (most + 1)])

    def digest(self) -> str:
        """Return a SHA-256 of the ids, column names and values, in their order."""
        digest = hashlib.sha256(json.dumps([len(self), self.column_names]).encode())
        parts = [pa.array(self.ids, pa.large_string()), *self.columns.values()]
        parts += self.events.contents() if self.events else []
        for part in parts if self.array is None else [*parts, self.array]:
            for array in [part] if isinstance(part, np.ndarray) else _text_arrays(part):
                digest.update(f"{array.dtype.str}{array.shape}".encode())
                digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()


def _text_arrays(text: Text) -> list[NDArray[Any]]:
    joined = "".join(text.to_pylist()).encode()
    return [pc.binary_length(text).to_numpy(), np.frombuffer(joined, np.uint8)]
