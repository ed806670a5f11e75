"""Codes that stand for "no value", such as -9999 or 9999-12-31, among a column's real values."""

import itertools
from collections.abc import Iterable
from datetime import date, timedelta

import numpy as np
import pyarrow as pa

from flwr_vfl.data.cells import Floats
from flwr_vfl.data.dates import read_dates
from flwr_vfl.data.names import quote
from flwr_vfl.data.numbers import read_numbers
from flwr_vfl.data.parsing import Parser
from flwr_vfl.errors import InputError

_SAMPLE = 20_000
_MOST_AT_EACH_END = 8
_FEWEST_ROWS, _SMALLEST_SHARE = 3, 0.001
# In units of the range that the middle 90% of the other values span.
_DISTANCE = 2.0
# A few price tiers, say, may lie further apart.
_FEW_VALUES, _DISTANCE_FROM_FEW = 8, 15.0


def find_placeholders(values: Floats) -> tuple[float, ...]:
    """Return the values that repeat, and lie far beyond either end of all the others."""
    sample = values[:: 1 + len(values) // _SAMPLE]
    distinct, counts = np.unique(
        sample[np.isfinite(sample)].clip(-1e300, 1e300), return_counts=True
    )
    if len(distinct) < 3:
        return ()
    gaps, repeats = np.diff(distinct), counts >= max(_FEWEST_ROWS, _SMALLEST_SHARE * counts.sum())

    def cuts(gaps: Floats, repeats: np.ndarray) -> list[int]:
        """Return how many values at one end could be codes: a wide gap follows them."""
        wide = np.flatnonzero(gaps[:_MOST_AT_EACH_END] > _DISTANCE * gaps.min()) + 1
        return [0, *(cut for cut in wide.tolist() if repeats[:cut].any())]

    choices: list[Floats] = []
    for low, high in itertools.product(cuts(gaps, repeats), cuts(gaps[::-1], repeats[::-1])):
        stop = len(distinct) - high
        if stop - low < 2 or not (low or high):
            continue
        rest, shares = distinct[low:stop], counts[low:stop].cumsum() / counts[low:stop].sum()
        span = np.ptp(rest[np.searchsorted(shares, [0.05, 0.95])]) or np.ptp(rest)
        distances = [gaps[end - 1] for end in (low, stop) if 0 < end < len(distinct)]
        if min(distances) > span * (_DISTANCE if len(rest) >= _FEW_VALUES else _DISTANCE_FROM_FEW):
            outside = (distinct < rest[0]) | (distinct > rest[-1])
            choices.append(distinct[outside & repeats])
    # Of two groups that are far from each other, the one with larger numbers is the codes.
    best = max(choices, key=lambda codes: (np.abs(codes).max(), len(codes)), default=np.zeros(0))
    return tuple(best.tolist())


def read_codes(declared: Iterable[str], parser: Parser, source: str) -> list[float]:
    """Return those of the `declared` codes that a column read by `parser` could hold."""
    codes = []
    for code in declared:
        number = read_numbers(pa.array([code])).values(".")[0]
        day = read_dates([code], parser.order or "dmy")[0]
        if np.isnan(number) and np.isnan(day):
            raise InputError(
                f"{source}: the placeholder {quote(code)} is neither a number nor a date. "
                "Remove it: words among numbers count as missing anyway."
            )
        codes.append(day if parser.kind == "date" else number)
    return [float(code) for code in codes if not np.isnan(code)]


def spell(codes: Iterable[float], is_date: bool = False) -> str:
    """Return the codes as a user would write them."""
    if is_date:
        return ", ".join(str(date(1970, 1, 1) + timedelta(days=code // 1)) for code in codes)
    return ", ".join(f"{code:.15g}" for code in codes)
