"""A column's cells: float64 if all are plain numbers or missing, and else Arrow strings."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Rows: TypeAlias = NDArray[np.integer]
Mask: TypeAlias = NDArray[np.bool_]
Text: TypeAlias = Any  # An Arrow array of strings without nulls. Arrow ships no type stubs.
Column: TypeAlias = Floats | Text

# Words for "missing" that could also be a real value, such as a severity of "none".
DOUBTFUL_MISSING = ("none", "nil", "missing", "-", "--", "---", "\u2013", "\u2014", "?", ".")
CERTAIN_MISSING = (
    *("", "na", "n/a", "n.a.", "n.a", "nan", "-nan", "nat", "null", "(null)", "<na>", "\\n"),
    *("(blank)", "#n/a", "#na", "#null!", "#div/0!", "#value!", "#ref!", "#num!", "#name?"),
)
MISSING = CERTAIN_MISSING + DOUBTFUL_MISSING
BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n", "0"), 0.0),
}
# Above this, float64 no longer holds every whole number.
LARGEST_EXACT = 2.0**53
_COULD_BE_THOUSANDS = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"


def mask(flags: Any) -> Mask:
    """Return Arrow booleans as a NumPy array."""
    return np.asarray(flags.to_numpy(zero_copy_only=False), bool)


def matches(text: Text, pattern: str) -> Mask:
    """Tell which cells contain the regular expression `pattern`."""
    return mask(pc.match_substring_regex(text, pattern))


def is_missing(text: Text, words: tuple[str, ...] = MISSING) -> Mask:
    """Tell which cells are empty or spell a missing value."""
    return mask(pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(text)), pa.array(words)))


def sample(text: Text) -> Text:
    """Return at most a few thousand of the cells that are not missing, spread evenly."""
    present = text.filter(~is_missing(text))
    return present.take(np.arange(0, len(present), 1 + len(present) // 3000))


def as_text(column: Column) -> Text:
    """Return the cells as text. Whole numbers are digits alone, and missing ones are empty."""
    if not isinstance(column, np.ndarray):
        return column
    whole = (column == np.floor(column)) & (np.abs(column) < LARGEST_EXACT)
    text = pa.array(np.where(whole, column, 0).astype(np.int64)).cast(pa.large_string())
    if not whole.all():
        text = pc.if_else(whole, text, pa.array(column, from_pandas=True).cast(pa.large_string()))
    return text.fill_null("")


def distinct(column: Column) -> tuple[Text, Rows]:
    """Return the distinct cells as text, and each row's position among them."""
    if isinstance(column, np.ndarray):
        values, codes = np.unique(column, return_inverse=True)
        return as_text(values), codes
    encoded = column.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def category_keys(words: Text) -> list[str]:
    """Return what identifies each word as a category. Missing values have the key ``""``.

    Letter case, padding and the spelling of a number do not count, so a category is the same
    whether or not its column could be stored as numbers.
    """
    words = pc.utf8_trim_whitespace(words)
    keys = [
        unicodedata.normalize("NFC", " ".join(word.split())).casefold()
        for word in words.to_pylist()
    ]
    rows = np.flatnonzero(matches(words, r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"))
    values = words.take(rows).cast(pa.float64()).to_numpy()
    for row, value, key in zip(rows, values, as_text(values).to_pylist(), strict=True):
        if abs(value) < LARGEST_EXACT:
            keys[row] = key
    return ["" if key in MISSING else key for key in keys]


def count_keys(column: Column) -> Counter[str]:
    """Return how many rows have each category."""
    words, codes = distinct(column)
    counts: Counter[str] = Counter()
    for key, count in zip(category_keys(words), np.bincount(codes).tolist(), strict=True):
        counts[key] += count
    return counts


def look_up(column: Column, keys: Sequence[str]) -> NDArray[np.intp]:
    """Return the position of each row's category among `keys`, or else -1."""
    words, codes = distinct(column)
    slots = {key: slot for slot, key in enumerate(keys)}
    return np.array([slots.get(key, -1) for key in category_keys(words)], np.intp)[codes]


def compact(text: Text, decimal: str | None) -> Floats | None:
    """Return the cells as numbers if each is a plain number or missing, and else None.

    Cells such as ``1.250`` stay text unless another shows that the point is a decimal point.
    """
    try:
        values = text.cast(pa.float64())
    except pa.ArrowInvalid:
        text = pc.if_else(is_missing(text), None, pc.utf8_trim_whitespace(text))
        try:
            values = text.cast(pa.float64())
        except pa.ArrowInvalid:
            return None
        text = text.fill_null("")
    numbers: Floats = values.to_numpy(zero_copy_only=False)
    huge = np.flatnonzero(np.abs(numbers) >= LARGEST_EXACT)
    if len(huge) and matches(text.take(huge), r"^[+-]?\d+$").any():
        return None
    if decimal == ".":
        return numbers
    # The first cells nearly always settle it, which spares a pass over the rest.
    for cells in (text[:32], text):
        pointed = cells.filter(pc.match_substring(cells, "."))
        if len(pointed) and decimal == ",":
            return None
        if not matches(pointed, _COULD_BE_THOUSANDS).all():
            return numbers
    return None if len(pointed) else numbers


class ColumnBuilder:
    """Collects a column block by block, so that plain numbers are never all held as text."""

    def __init__(self, verbatim: bool, decimal: str | None) -> None:
        self._numeric = not verbatim
        self._decimal = decimal
        self._blocks: list[Column] = [np.zeros(0)]

    def add(self, text: Text) -> None:
        """Append the cells of one block."""
        numbers = compact(text, self._decimal) if self._numeric else None
        self._numeric = numbers is not None
        self._blocks.append(text.cast(pa.large_string()) if numbers is None else numbers)

    def finish(self) -> Column:
        """Return the column and free the blocks."""
        blocks, self._blocks = self._blocks, []
        if self._numeric:
            # Arrow's allocator can reuse the blocks' memory for the next column. NumPy's cannot.
            return pa.concat_arrays([pa.array(block) for block in blocks]).to_numpy()
        return pa.concat_arrays([as_text(block) for block in blocks])
