"""Where each of a table's columns lies among its preprocessed features, and how to read it."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

ONE_HOT = 100


def positions(known: ArrayLike, values: NDArray[np.floating]) -> NDArray[np.intp]:
    """Return where each of `values` is among the rising numbers `known`, or else -1."""
    ended = np.append(known, np.nan)
    found = np.searchsorted(ended[:-1], values)
    return np.where(ended[found] == values, found, -1)


@dataclass(frozen=True)
class Marks:
    """Features that give an identity: one each for `one_hot` of them, then the `spelled` others.

    Those are numbered in three one-hot digits, so that 10,000 take 66 features.
    """

    one_hot: int = 0
    spelled: int = 0

    @classmethod
    def of(cls, count: int) -> Self:
        """Return the marks of `count` identities, of which the first are the commonest."""
        return cls(min(count, ONE_HOT), max(count - ONE_HOT, 0))

    @property
    def width(self) -> int:
        """The number of features."""
        return self.one_hot + 3 * math.ceil(math.cbrt(self.spelled) - 1e-9)

    def write(self, identities: NDArray[np.intp], out: NDArray[np.float32]) -> None:
        """Set the features of `identities`, of which -1 is none, in the zeros `out`."""
        rows = np.flatnonzero((identities >= 0) & (identities < self.one_hot))
        out[rows, identities[rows]] = 1
        rows, base = np.flatnonzero(identities >= self.one_hot), (self.width - self.one_hot) // 3
        for place in range(3):
            digit = (identities[rows] - self.one_hot) // base**place % base
            out[rows, self.one_hot + place * base + digit] = 1

    def read(self, features: NDArray[np.floating]) -> NDArray[np.intp]:
        """Undo `write`. Features that it did not write, such as an attack's, stay in range."""
        digits = np.arange(base := (self.width - self.one_hot) // 3)
        weights = np.r_[1 + np.arange(self.one_hot + base), digits * base, digits * base**2]
        found = np.rint(features @ weights.astype(features.dtype))
        return np.asarray(found.clip(0, self.one_hot + self.spelled) - 1, np.intp)


@dataclass(frozen=True)
class Column:
    """One column's features, which are ``start`` to ``stop`` of a flattened row.

    A torch bottom takes the features as they are. Other learners read a column in two ways: as
    `quantities`, which have an order, and as `identities`, which have none.

    First come the quantities, of which a category has none. If it `is_vector`, they mean something
    only together, as the components of a text do. Then come the `marks` of identities, and last
    the `flags`, which are identities without a value. The rising values of the first feature in
    `repeated` are identities too, and need no mark.
    """

    name: str
    start: int
    stop: int
    is_category: bool = False
    flags: int = 0
    is_vector: bool = False
    marks: Marks = Marks()
    repeated: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.is_category and not self.marks.width:
            object.__setattr__(self, "marks", Marks(self.stop - self.start))

    @property
    def identity_count(self) -> int:
        """How many values `identities` can take, beside -1."""
        return len(self.repeated) + self.flags + self.marks.one_hot + self.marks.spelled

    def quantities(self, features: NDArray[np.floating]) -> NDArray[np.floating]:
        """Return ``[rows, any number]``, with NaN where there is none. The first is the value."""
        flags = self.stop - self.flags
        values = features[:, self.start : flags - self.marks.width]
        return np.where(features[:, flags : self.stop].any(1, keepdims=True), np.nan, values)

    def identities(self, features: NDArray[np.floating]) -> NDArray[np.intp]:
        """Return ``[rows]``: the number of each row's category or repeated value, or else -1."""
        found, first = positions(self.repeated, features[:, self.start]), len(self.repeated)
        stop = self.stop
        for marks in (Marks(self.flags), self.marks):
            if marks.width:
                own = marks.read(features[:, stop - marks.width : stop])
                found = np.where(own < 0, found, first + own)
            first, stop = first + marks.one_hot, stop - marks.width
        return found
