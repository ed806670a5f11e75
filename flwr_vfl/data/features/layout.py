"""Where each of a table's columns lies among its preprocessed features."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Column:
    """One column's features, which are ``start`` to ``stop`` of a flattened row.

    Attributes
    ----------
    is_category : bool
        Whether they are one-hot. Otherwise the first is the value, scaled in rising order.
    flags : int
        How many of the last features mark a value as missing.
    """

    name: str
    start: int
    stop: int
    is_category: bool = False
    flags: int = 0
