"""Which of a column's numbers repeat for a reason other than rounding, as codes do."""

from typing import NamedTuple

import numpy as np

from flwr_vfl.data.cells import Floats, Mask, Rows

# In units of the range that the middle 90% of the ordinary rows span.
_DISTANCE = 2.0
_COMMON_SHARE, _LARGE_SHARE = 0.005, 0.05
_FEW_VALUES, _MOST_FAR = 30, 8


class Repeats(NamedTuple):
    """The distinct finite `values`, rising, and how many rows hold each.

    Some `stand_out`: unlike those of a rounded measurement, they are much commoner than the values
    a step away. Some of those lie `far` from the ordinary rows, as -9999 does. The values
    `are_codes` if many of the common ones stand out without being round, as postcodes do.
    """

    values: Floats
    counts: Rows
    stand_out: Mask
    far: Mask
    are_codes: bool

    def identities(self, is_number: bool, among_words: bool) -> tuple[Rows, Mask]:
        """Return the values worth an identity, commonest first, and which are worth a feature."""
        values, counts, total = self.values, self.counts, self.counts.sum()
        are_codes, is_common = self.are_codes or among_words, counts >= _COMMON_SHARE * total
        # Whole numbers could be codes, unless they thin out towards their ends as measurements do.
        could_be_codes = is_number and len(values) > 2 and not (values % 1).any()
        if could_be_codes and len(near := values[~self.far]) > _FEW_VALUES:
            lower, upper = values[np.searchsorted(counts.cumsum(), [total / 4, total * 3 / 4])]
            could_be_codes = bool(upper - lower > 0.4 * np.ptp(near) and np.median(counts) > 2)
        chosen = (counts > 2) & (are_codes or could_be_codes) | self.stand_out & is_common
        marked = is_common & (are_codes | self.stand_out & (counts >= _LARGE_SHARE * total))
        ranked = np.argsort(-counts, kind="stable")
        marked[ranked[self.far[ranked]][:_MOST_FAR]] = True
        return ranked[(chosen | self.far)[ranked]], marked


def find_repeats(column: Floats) -> Repeats:
    """Count the values of `column`."""
    values, counts = np.unique(column[np.abs(column) < 1e300], return_counts=True)
    stand_out, far = np.zeros((2, len(values)), bool)
    # With more rows, more values repeat by chance.
    least = 1 + np.log(max(counts.sum(), 10))
    if len(values) <= 2 or not len(often := np.flatnonzero(counts >= least)):
        return Repeats(values, counts, stand_out, far, False)
    step = np.quantile(np.diff(values), 0.25, method="lower")
    beside = values[often] + step * np.array([[-1], [1]])
    nearest = np.searchsorted(values, beside - step / 20).clip(max=len(values) - 1)
    neighbours = counts[nearest] * (np.abs(values[nearest] - beside) <= step / 20)
    stand_out[often] = counts[often] >= least + 2 * neighbours.sum(0)
    are_codes = np.isin(values[stand_out] % 10, range(1, 10)).sum() > max(2, len(often) / 3)
    ordinary = np.cumsum(counts * (are_codes | ~stand_out))
    if ordinary[-1] >= _LARGE_SHARE * counts.sum():
        low, high = values[np.searchsorted(ordinary, ordinary[-1] * np.array([0.05, 0.95]))]
        reach = _DISTANCE * max(high - low, 2 * step)
        far = stand_out & ((values < low - reach) | (values > high + reach))
    return Repeats(values, counts, stand_out, far, bool(are_codes))
