"""Fitted encoders of a column of words: categories, or lists of tags."""

from collections import Counter
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.data import cells
from flwr_vfl.data.features.layout import ONE_HOT, Column, Marks
from flwr_vfl.data.features.ranges import report
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.recognition import split_tags

_UNSEEN = "is a value that training did not see"
_MOST_TAGS = 200


def commonest(counts: Counter[str], least: int, most: int) -> list[str]:
    """Return the `most` frequent keys that occur `least` times, whatever the rows' order."""
    return sorted((k for k in counts if counts[k] >= least), key=lambda k: (-counts[k], k))[:most]


@dataclass(frozen=True)
class CategoryEncoder:
    """An identity for each category, and one shared by the rest if training had more.

    Missing is the category ``""``. Without the shared identity, an unseen category is all zeros.
    Unless it `is_spelled`, every identity has a feature of its own.
    """

    categories: tuple[str, ...]
    has_rest: bool
    is_spelled: bool = False
    kind: ClassVar[str] = "category"

    @classmethod
    def fit(cls, counts: Counter[str], most: int) -> Self:
        """Keep the `most` frequent categories. Among many, those of one row count as the rest."""
        kept = commonest(counts, 1 if len(counts) <= ONE_HOT else 2, most)
        return cls((*sorted(kept[:ONE_HOT]), *kept[ONE_HOT:]), len(kept) < len(counts), True)

    def place(self, name: str, start: int) -> Column:
        """Return the layout of the features, which begin at `start`."""
        count = len(self.categories) + self.has_rest
        marks = Marks.of(count) if self.is_spelled else Marks(count)
        return Column(name, start, start + marks.width, is_category=True, marks=marks)

    def encode(self, table: Table, name: str, out: NDArray[np.float32]) -> None:
        """Write the features of the column `name` into `out`, which starts as zeros."""
        found = cells.look_up(table.columns[name], self.categories)
        if self.has_rest:
            found[found < 0] = len(self.categories)
        self.place(name, 0).marks.write(found, out)

    def check(self, table: Table, name: str) -> None:
        """Report unseen categories. New ones are usual among many, and so is one, like a month."""
        if self.has_rest:
            return
        unseen = cells.look_up(column := table.columns[name], self.categories) < 0
        new = list(cells.count_keys(column.take(np.flatnonzero(unseen))))
        is_usual = len(self.categories) > ONE_HOT or (len(new) == 1 and new != [""])
        filled = unseen | (cells.look_up(column, [""]) < 0)
        report(table, name, unseen, filled, _UNSEEN, 1 if is_usual else 0.5)


@dataclass(frozen=True)
class TagEncoder:
    """The logarithm of the number of tags, 0 or 1 for each common tag, and the whole `lists`."""

    separator: str
    tags: tuple[str, ...]
    lists: CategoryEncoder
    kind: ClassVar[str] = "tags"

    @classmethod
    def fit(cls, counts: Counter[str], separator: str, most: int) -> Self:
        """Fit to the training rows' `counts` of each list."""
        tags: Counter[str] = Counter()
        for cell, count in counts.items():
            tags.update(dict.fromkeys(split_tags(cell, separator), count))
        common = commonest(tags, 2, min(most, _MOST_TAGS))
        return cls(separator, tuple(common), CategoryEncoder.fit(counts, most))

    def place(self, name: str, start: int) -> Column:
        """Return the layout of the features, which begin at `start`."""
        lists = self.lists.place(name, start + 1 + len(self.tags))
        return Column(name, start, lists.stop, marks=lists.marks)

    def encode(self, table: Table, name: str, out: NDArray[np.float32]) -> None:
        """Write the features of the column `name` into `out`, which starts as zeros."""
        sizes, held, codes = self._read(table, name)
        out[:, 0], out[:, 1 : 1 + len(self.tags)] = np.log1p(sizes)[codes], held[codes]
        self.lists.encode(table, name, out[:, 1 + len(self.tags) :])

    def check(self, table: Table, name: str) -> None:
        """Report the lists that have no known tag, as after a change of separator."""
        sizes, held, codes = self._read(table, name)
        filled, most = sizes[codes] > 0, 0.9 if len(self.tags) < _MOST_TAGS else 1
        report(table, name, filled & (held.sum(1)[codes] == 0), filled, _UNSEEN, most)

    def _read(self, table: Table, name: str) -> tuple[cells.Rows, cells.Mask, cells.Rows]:
        """Return each distinct list's size and known tags, and which list each row has."""
        words, codes = cells.distinct(table.columns[name])
        lists = [split_tags(cell, self.separator) for cell in cells.category_keys(words)]
        slots = {tag: slot for slot, tag in enumerate(self.tags)}
        held = np.zeros((len(lists), len(slots)), bool)
        for row, tags in enumerate(lists):
            held[row, [slots[tag] for tag in tags if tag in slots]] = True
        return np.array([len(tags) for tags in lists], np.intp), held, codes
