"""Codes that stand for "no value", such as -9999 or 9999-12-31, among a column's real values."""

import itertools
from collections.abc import Iterable
from datetime import date

import numpy as np
import pyarrow as pa

from flwr_vfl.data.cells import Floats
from flwr_vfl.data.names import quote
from flwr_vfl.data.values.dates import read_dates
from flwr_vfl.data.values.numbers import read_numbers
from flwr_vfl.data.values.parsing import Parser
from flwr_vfl.errors import InputError

_SAMPLE = 20_000
_MOST_AT_EACH_END = 8
_FEWEST_ROWS, _SMALLEST_SHARE = 3, 0.001
# A code that fills this share of the rows is found behind a few stray values, such as typos.
_COMMON_SHARE, _STRAY_SHARE = 0.05, 0.01
# In units of the range that the middle 90% of the other values span.
_DISTANCE = 2.0
# A few price tiers, say, may lie further apart.
_FEW_VALUES, _DISTANCE_FROM_FEW = 8, 15.0
# Among amounts that are never negative, these are codes however near they lie.
_NEGATIVE_CODES = [1 - 10**digits for digits in range(2, 12)]


def find_placeholders(values: Floats) -> tuple[float, ...]:
    """Return the values that repeat, and lie far beyond either end of all the others."""
    sample = values[:: 1 + len(values) // _SAMPLE]
    distinct, counts = np.unique(
        sample[np.isfinite(sample)].clip(-1e300, 1e300), return_counts=True
    )
    if len(distinct) < 3:
        return ()
    total, gaps = counts.sum(), np.diff(distinct)
    repeats = counts >= max(_FEWEST_ROWS, _SMALLEST_SHARE * total)

    def cuts(end: slice) -> list[int]:
        """Return how many values at one end could be codes: a wide gap follows them."""
        common = int((counts[end] >= _COMMON_SHARE * total).argmax())
        start = common if counts[end][:common].sum() <= _STRAY_SHARE * total else 0
        near = {*range(_MOST_AT_EACH_END), *range(start, start + _MOST_AT_EACH_END)}
        wide = near.intersection(np.flatnonzero(gaps[end] > _DISTANCE * gaps.min()).tolist())
        return [0, *(last + 1 for last in sorted(wide) if repeats[end][: last + 1].any())]

    choices: list[Floats] = []
    if repeats[0] and distinct[0] in _NEGATIVE_CODES and distinct[1] >= 0:
        choices.append(distinct[:1])
    for low, high in itertools.product(cuts(np.s_[:]), cuts(np.s_[::-1])):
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
        # The last microsecond of 9999 rounds up to the next year.
        days = (min(code // 1, (date.max - date(1970, 1, 1)).days) for code in codes)
        return ", ".join(str(np.datetime64(int(day), "D")) for day in days)
    return ", ".join(f"{code:.15g}" for code in codes)
