"""The fitted encoder of a column that has an order: numbers, booleans, dates or times of day."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Floats, Rows
from flwr_vfl.data.features.categories import commonest
from flwr_vfl.data.features.layout import Column, Marks, positions
from flwr_vfl.data.features.ranges import Range, report
from flwr_vfl.data.features.scaling import Scaler
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.parsing import NOUNS, Parser
from flwr_vfl.data.values.repeats import find_repeats
from flwr_vfl.data.values.units import without_units

# In days: the year, the week and the day.
PERIODS: tuple[float, ...] = (365.2425, 7.0, 1.0)
# With more words than this among them, the numbers are codes too.
_FEW_WORDS = 3


@dataclass(frozen=True)
class QuantityEncoder:
    """A scaled value, with an identity for blanks and for the words and numbers that repeat.

    After the value come a sine and cosine for each of `periods`, 0 or 1 for each further unit,
    marks for the `marked` numbers and the `words`, and flags for the `placeholders` and for all
    other missing values: the words, and the `blanks`, which are codes that training did not see.
    The identities of the `repeated` numbers are told from their scaled values.
    """

    parser: Parser
    scaler: Scaler
    flags_missing: bool
    periods: tuple[float, ...]
    placeholders: tuple[float, ...] = ()
    blanks: tuple[float, ...] = ()
    marked: tuple[float, ...] = ()
    repeated: tuple[float, ...] = ()
    words: tuple[str, ...] = ()
    usual: Range | None = None
    stray_share: float | None = None  # Of the filled cells, those that were not understood.
    units: tuple[str, ...] = ()

    @classmethod
    def fit(
        cls, parser: Parser, values: Floats, words: Counter[str], codes: list[float], most: int
    ) -> Self:
        """Fit to the training rows' `values`, among which `codes` are none, and their other cells.

        At `most` so many of those `words`, and so many numbers, get an identity.
        """
        seen = tuple(code for code in codes if (values == code).any())
        unseen, has_gaps = tuple(code for code in codes if code not in seen), bool(words)
        filled = len(values) - words.pop("", 0)
        kept = commonest(words, 2, most)
        found = find_repeats(values := np.where(np.isin(values, codes), np.nan, values))
        values[np.isin(values, found.values[found.far])] = np.nan
        scaler, near = Scaler.fit(values[:, None]), values[np.abs(values) < 1e300]
        periods: tuple[float, ...] = ()
        if parser.kind in ("date", "time") and len(near):
            # A cycle that the training rows have not gone through cannot be told from a trend.
            span = np.ptp(near) if parser.kind == "date" else 1
            periods = tuple(p for p in PERIODS if span >= p and np.ptp(near % p) > 0)
        ranked, is_marked = found.identities(parser.kind == "number", len(kept) > _FEW_WORDS)
        numbers, is_marked = found.values[chosen := np.sort(ranked[:most])], is_marked[chosen]
        # Long codes may differ by less than a float32 resolves.
        scaled = scaler.exact(numbers)
        is_marked |= np.isin(scaled, scaled[1:][np.diff(scaled) == 0])
        marked, repeated = (tuple(numbers[own].tolist()) for own in (is_marked, ~is_marked))
        strays = (words.total() - sum(words[word] for word in kept)) / filled
        identities = seen, unseen, marked, repeated, tuple(kept)
        return cls(parser, scaler, has_gaps, periods, *identities, Range.fit(near), strays)

    @property
    def kind(self) -> str:
        """``number``, ``boolean``, ``date`` or ``time``."""
        return self.parser.kind

    def place(self, name: str, start: int) -> Column:
        """Return the layout of the features, which begin at `start`."""
        flags = len(self.placeholders) + self.flags_missing
        marks = Marks.of(len(self.marked) + len(self.words))
        stop = start + 1 + 2 * len(self.periods) + len(self.units[1:]) + marks.width + flags
        repeated = tuple(self.scaler.exact(np.array(self.repeated)).tolist())
        return Column(name, start, stop, flags=flags, marks=marks, repeated=repeated)

    def encode(self, table: Table, name: str, out: NDArray[np.float32]) -> None:
        """Write the features of the column `name` into `out`, which starts as zeros."""
        values, unit, word = self._read(table, name)
        layout, units = self.place(name, 0), 1 + 2 * len(self.periods)
        for index, code in enumerate(self.placeholders, layout.stop - layout.flags):
            out[:, index] = values == code
        missing = np.isnan(values) | np.isin(values, self.blanks)
        values = np.where(missing | np.isin(values, self.placeholders), np.nan, values)
        out[:, :1] = self.scaler.transform(values[:, None])
        for index, period in enumerate(self.periods):
            angle = 2 * np.pi * (values % period) / period
            out[:, 1 + 2 * index] = np.nan_to_num(np.sin(angle))
            out[:, 2 + 2 * index] = np.nan_to_num(np.cos(angle))
        for index in range(len(self.units[1:])):
            out[:, units + index] = unit == index + 1
        found = np.where(word < 0, positions(self.marked, values), len(self.marked) + word)
        layout.marks.write(found, out[:, units + len(self.units[1:]) :])
        if self.flags_missing:
            out[:, -1] = missing
        elif self.repeated:
            # A blank takes the median's place in the order, and must not take its identity.
            out[missing, 0] = np.nextafter(out[missing, 0], np.float32(np.inf))

    def check(self, table: Table, name: str) -> None:
        """Report unreadable cells and far numbers. Dates may move on as far as they like."""
        values, _, word = self._read(table, name)
        unread, filled = np.isnan(values) & (word < 0), np.ones(len(table), bool)
        if self.flags_missing:
            gaps = np.flatnonzero(unread)
            filled[gaps] = cells.look_up(table.columns[name].take(gaps), [""]) < 0
        # A fit of the first layout does not say how many of its missing cells were words.
        strays = 0.9 * self.flags_missing if self.stray_share is None else self.stray_share
        report(table, name, unread & filled, filled, f"is not {NOUNS[self.kind]}", 0.5 + strays / 2)
        if len(table) > 1 and not filled.any():
            table.note(f"Column '{name}' has no usable value in this file.")
        if self.kind != "date":
            known = np.isin(values, (*self.placeholders, *self.blanks, *self.marked))
            usual = self.usual or Range(self.scaler.low[0], self.scaler.high[0])
            usual.check(table, name, np.where(known, np.nan, values))

    def _read(self, table: Table, name: str) -> tuple[Floats, Rows, Rows]:
        """Return each row's value or NaN, and its position among the units and the words, or -1."""
        table, unit = without_units(table, name, self.units)
        values, word = self.parser.parse(table, name), np.full(len(table), -1)
        if self.words:
            gaps = np.flatnonzero(np.isnan(values))
            word[gaps] = cells.look_up(table.columns[name].take(gaps), self.words)
        return values, unit, word
