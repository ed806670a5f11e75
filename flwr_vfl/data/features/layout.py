"""Where each of a table's columns lies among its preprocessed features, and how to read it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Column:
    """One column's features, which are ``start`` to ``stop`` of a flattened row.

    A torch bottom takes the features as they are. Other learners read a column in two ways: as
    `quantities`, which have an order, and as `identities`, which have none.

    Attributes
    ----------
    is_category : bool
        Whether they are one-hot. Otherwise the first is the value, scaled in rising order.
    flags : int
        How many of the last features mark a value as missing.
    is_vector : bool
        Whether the quantities mean something only together, as the components of a text do.
    """

    name: str
    start: int
    stop: int
    is_category: bool = False
    flags: int = 0
    is_vector: bool = False

    @property
    def identity_count(self) -> int:
        """How many values `identities` can take, beside -1."""
        return self.stop - self.start if self.is_category else self.flags

    def quantities(self, features: NDArray[np.floating]) -> NDArray[np.floating]:
        """Return ``[rows, any number]``, with NaN where there is none. The first is the value."""
        values = features[:, self.start : self.stop - self.identity_count]
        return np.where((self.identities(features) < 0)[:, None], values, np.nan)

    def identities(self, features: NDArray[np.floating]) -> NDArray[np.intp]:
        """Return ``[rows]``: the number of each row's category or special value, or else -1."""
        own = features[:, self.stop - self.identity_count : self.stop]
        if not self.identity_count:
            return np.full(len(features), -1)
        return np.where(own.any(1), own.argmax(1), -1)
