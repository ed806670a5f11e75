"""Telling categorical codes, such as postcodes, from whole-number quantities."""

import numpy as np

from flwr_vfl.data.cells import Floats
from flwr_vfl.data.names import words_of

_CODE_WORDS = {
    *("code", "cd", "zip", "zipcode", "postcode", "postal", "plz", "mcc", "sic", "naics", "nace"),
    *("id", "type", "category", "region", "branch", "store", "country", "state", "segment", "sku"),
}
_QUANTITY_WORDS = {
    *("count", "n", "num", "number", "times", "grade", "rating", "score", "stars", "level"),
    *("quality", "rank", "age", "years", "months", "days", "amount", "price", "balance", "total"),
}
_SAMPLE = 5000


def are_codes(name: str, values: Floats) -> bool:
    """Tell whether the numbers in the column `name` are probably codes."""
    sample = values[:: 1 + len(values) // _SAMPLE]
    if not np.isfinite(sample).all() or (sample != np.floor(sample)).any() or (sample < 0).any():
        return False
    distinct, counts = np.unique(sample, return_counts=True)
    if len(distinct) < 3 or names_a_quantity(name):
        return False
    if _CODE_WORDS.intersection(words_of(name)[-1:]):
        return True
    # A measurement that repeats this much would fill its range, or be round.
    repeats = counts[counts > 1].sum() >= 0.9 * len(sample) and len(sample) >= 5 * len(distinct)
    is_sparse = len(distinct) < np.ptp(distinct) / 10 and np.median(np.diff(distinct)) > 2
    return bool(repeats and is_sparse and np.median(distinct) >= 100 and (distinct % 50).any())


def names_a_quantity(name: str) -> bool:
    """Tell whether a column's name says that it counts or grades something."""
    words = words_of(name)
    return bool(_QUANTITY_WORDS.intersection(words)) and words[-1] not in _CODE_WORDS
