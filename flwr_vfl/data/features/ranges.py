"""Refusing rows to score in which a column no longer holds what it held at training."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from flwr_vfl.data.cells import Floats, Mask
from flwr_vfl.data.table import Table
from flwr_vfl.errors import InputError

# Fewer odd rows than this, or than this share of all, may be honest and get only a note.
_FEWEST_ROWS, _SMALLEST_SHARE = 10, 0.05


@dataclass(frozen=True)
class Range:
    """Where a column's training values lie. Only zero lies nearer to zero than `tiny`."""

    low: float
    high: float
    tiny: float = 0.0

    @classmethod
    def fit(cls, values: Floats) -> Self:
        """Fit to finite `values`, less the two most extreme at each end, which may be typos."""
        values = np.sort(values)
        if not len(sizes := np.abs(values[values != 0])):
            return cls(0, 0)
        extremes = min(2, len(sizes) // 100)
        tiny = max(sizes.min() / 3, np.quantile(sizes, 0.01) / 10) if extremes else 0
        return cls(float(values[extremes]), float(values[-1 - extremes]), float(tiny))

    def check(self, table: Table, name: str, values: Floats) -> None:
        """Report the `values` that a tail or a trend does not explain. Zero has no unit."""
        # A year or a counter outgrows its range, and not by half its size.
        margin = max(self.high - self.low, abs(self.low) / 2, abs(self.high) / 2)
        far = (values < self.low - margin) | (values > self.high + margin)
        sized, small = np.abs(values) > 0, np.abs(values) < max(self.tiny, self.low / 3)
        # Any measurement comes near zero now and then.
        if (small & sized).sum() > max(sized.sum() / 2, 2):
            far |= small
        if self.low < self.high:
            report(table, name, far & sized, sized, "is far outside the values of training")


def report(table: Table, name: str, odd: Mask, among: Mask, fault: str, most: float = 0.5) -> None:
    """Note the `odd` rows of a column. Refuse it if they exceed the share `most` of `among`."""
    if not (count := int(odd.sum())):
        return
    more = f", as in {count:,} of {len(table):,} rows" if count > 1 else ""
    found = f"{table.cell(name, int(odd.argmax()))} {fault}{more}."
    if count >= max(_FEWEST_ROWS, _SMALLEST_SHARE * len(table)) and count > most * among.sum():
        raise InputError(
            f"{table.name}: {found} If its unit or spelling has changed, write it as it was "
            "for training. Otherwise train again."
        )
    table.note(found)
