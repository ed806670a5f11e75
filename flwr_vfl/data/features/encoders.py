"""Fitted encoders of one column each: numbers, booleans and dates, or categories."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Floats, Rows
from flwr_vfl.data.features.scaling import Scaler
from flwr_vfl.data.names import quote
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.parsing import Parser

# In days: the year, the week and the day.
_PERIODS = (365.2425, 7.0, 1.0)


@dataclass(frozen=True)
class ValueEncoder:
    """A scaled value, a sine and cosine for each of a date's `periods`, and a missing flag.

    Attributes
    ----------
    placeholders : tuple of float
        Codes that count as missing. Each has a flag of its own.
    blanks : tuple of float
        Declared codes that training did not see. They count as plain missing values.
    """

    parser: Parser
    scaler: Scaler
    flags_missing: bool
    periods: tuple[float, ...]
    placeholders: tuple[float, ...] = ()
    blanks: tuple[float, ...] = ()

    @classmethod
    def fit(cls, parser: Parser, values: Floats, codes: Collection[float] = ()) -> Self:
        """Fit to the training rows' parsed `values`, among which `codes` stand for no value."""
        placeholders = tuple(sorted(code for code in codes if (values == code).any()))
        blanks, has_gaps = tuple(sorted({*codes} - {*placeholders})), bool(np.isnan(values).any())
        values = np.where(np.isin(values, placeholders), np.nan, values)
        periods: tuple[float, ...] = ()
        if parser.kind == "date" and not np.isnan(values).all():
            days = values[~np.isnan(values)]
            # A cycle that the training rows have not gone through cannot be told from a trend.
            periods = tuple(p for p in _PERIODS if np.ptp(days) >= p and np.ptp(days % p) > 0)
        return cls(parser, Scaler.fit(values[:, None]), has_gaps, periods, placeholders, blanks)

    @property
    def kind(self) -> str:
        """``number``, ``boolean`` or ``date``."""
        return self.parser.kind

    @property
    def width(self) -> int:
        """The number of features."""
        return 1 + 2 * len(self.periods) + len(self.placeholders) + self.flags_missing

    def encode(self, table: Table, name: str, out: NDArray[np.float32]) -> None:
        """Write the features of the column `name` into `out`, of shape [rows, width]."""
        values = self.parser.parse(table, name)
        missing = np.isnan(values)
        if missing.any() and (stray := self.parser.strays(table, name, values)):
            table.note(f"{stray}: read as missing.")
        if len(table) > 1 and missing.all():
            table.note(f"Column '{name}' has no usable value in this file.")
        for index, code in enumerate(self.placeholders, 1 + 2 * len(self.periods)):
            out[:, index] = values == code
        if self.placeholders or self.blanks:
            missing |= np.isin(values, self.blanks)
            values = np.where(missing | np.isin(values, self.placeholders), np.nan, values)
        out[:, :1] = self.scaler.transform(values[:, None])
        for index, period in enumerate(self.periods):
            angle = 2 * np.pi * (values % period) / period
            out[:, 1 + 2 * index] = np.nan_to_num(np.sin(angle))
            out[:, 2 + 2 * index] = np.nan_to_num(np.cos(angle))
        if self.flags_missing:
            out[:, -1] = missing

    def state(self) -> dict[str, Any]:
        """Return the encoder as JSON values."""
        return {
            "parser": asdict(self.parser),
            "scaler": self.scaler.state(),
            "flags_missing": self.flags_missing,
            "periods": list(self.periods),
            "placeholders": list(self.placeholders),
            "blanks": list(self.blanks),
        }


@dataclass(frozen=True)
class CategoryEncoder:
    """One feature for each category, and one shared by the rest if training had more.

    Missing is the category ``""``. Without the shared feature, an unseen category is all zeros.
    """

    categories: tuple[str, ...]
    has_rest: bool

    @classmethod
    def fit(cls, counts: dict[str, int], most: int) -> Self:
        """Keep the `most` frequent categories among the training rows' `counts`."""
        ranked = sorted(counts, key=lambda key: (-counts[key], key))
        return cls(tuple(sorted(ranked[:most])), len(ranked) > most)

    @property
    def kind(self) -> str:
        """Always ``category``."""
        return "category"

    @property
    def width(self) -> int:
        """The number of features."""
        return len(self.categories) + self.has_rest

    def encode(self, table: Table, name: str, out: NDArray[np.float32]) -> None:
        """Write the features of the column `name` into `out`, which starts as zeros."""
        words, codes = cells.distinct(table.columns[name])
        slots = {key: slot for slot, key in enumerate(self.categories)}
        rest = len(slots) if self.has_rest else -1
        keys = cells.category_keys(words)
        chosen: Rows = np.array([slots.get(key, rest) for key in keys], np.intp)[codes]
        known = np.flatnonzero(chosen >= 0)
        out[known, chosen[known]] = 1.0
        unseen = np.flatnonzero((chosen < 0) & np.array([key != "" for key in keys], bool)[codes])
        if len(unseen):
            table.note(
                f"Column '{name}' has categories that training did not see in {len(unseen):,} of "
                f"{len(table):,} rows, such as {quote(words[codes[unseen[0]]].as_py())} on "
                f"{table.place(unseen[0])}."
            )

    def state(self) -> dict[str, Any]:
        """Return the encoder as JSON values."""
        return {"categories": list(self.categories), "has_rest": self.has_rest}


ColumnEncoder = ValueEncoder | CategoryEncoder


def encoder_from_state(state: dict[str, Any]) -> ColumnEncoder:
    """Undo either encoder's `state`."""
    if "categories" in state:
        return CategoryEncoder(tuple(state["categories"]), state["has_rest"])
    parser, scaler = Parser(**state["parser"]), Scaler.from_state(state["scaler"])
    lists = (tuple(state.get(key, ())) for key in ("periods", "placeholders", "blanks"))
    return ValueEncoder(parser, scaler, state["flags_missing"], *lists)
