"""Fit the label holder's own columns to the features that an old checkpoint's weights read."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Column, Floats, Mask, Rows, Text
from flwr_vfl.data.features.categories import CategoryEncoder, commonest
from flwr_vfl.data.features.inference import ColumnEncoder, identifies_rows
from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.data.features.quantities import PERIODS, QuantityEncoder
from flwr_vfl.data.features.scaling import BOUND, Scaler
from flwr_vfl.data.names import fold
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.conventions import Conventions
from flwr_vfl.data.values.dates import read_dates
from flwr_vfl.data.values.numbers import read_numbers
from flwr_vfl.data.values.parsing import Parser


def old_preprocessor(table: Table, rows: Rows, options: ReadOptions, version: int) -> Preprocessor:
    """Return what the release that stored format `version` fitted. It may have no columns."""
    fitted, file = Preprocessor(format=1), Conventions(table, rows)
    kinds = {fold(name): kind for name, kind in options.columns.items()}
    for name, column in table.columns.items():
        forced = kinds.get(fold(name))
        kind = forced or _recognise(column.take(rows))
        encoder: ColumnEncoder | None = None
        if kind == "category":
            encoder = _categories(cells.count_keys(column.take(rows)), bool(forced), options)
        elif kind != "ignore":
            parser = Parser.fit(kind, file, name, options.date_order)
            codes = parser.placeholders(options, name, table.name) if version > 1 else None
            encoder = _quantities(
                name, parser, parser.parse(table, name, rows), bool(forced), codes
            )
        fitted.description.append((name, encoder.kind if encoder else "ignore", ""))
        fitted.columns += [(name, encoder)] if encoder else []
    return fitted


def _recognise(column: Column) -> str:
    if isinstance(column, np.ndarray):
        return "boolean" if ((column == 0) | (column == 1) | np.isnan(column)).all() else "number"
    if not len(present := column.filter(~cells.is_missing(column))):
        return "number"
    text = present.take(np.arange(0, len(present), -(-len(present) // 2000)))
    keys, numbers = cells.category_keys(text), read_numbers(text).valid
    truths = np.array([key in cells.BOOLEANS for key in keys])
    mixes_letters = {"t", "f"} & set(keys) and {"y", "n"} & set(keys)
    if _mostly(truths, text, 0.99) and not (numbers & ~truths).any() and not mixes_letters:
        return "boolean"
    if _mostly(numbers, text, 0.9):
        return "number"
    dates = np.fmax(read_dates(text.to_pylist(), "dmy"), read_dates(text.to_pylist(), "mdy"))
    return "date" if _mostly(~np.isnan(dates), text, 0.9) else "category"


def _mostly(valid: Mask, text: Text, share: float) -> bool:
    strays = int((~valid).sum())
    if strays <= (1 - share) * len(valid) or (strays == 1 and len(valid) > 3):
        return True
    return len(text.filter(~valid).unique()) <= 3 and len(text.filter(valid).unique()) > 20


def _categories(counts: Counter[str], forced: bool, options: ReadOptions) -> CategoryEncoder | None:
    present = counts.total() - counts[""]
    single = sum(count == 1 for key, count in counts.items() if key)
    unrepeated = single > present / 2 if present >= 50 else single == present
    if len(counts) == 1 or (not forced and present >= 10 and unrepeated):
        return None
    kept = commonest(counts, 1, options.max_categories)
    return CategoryEncoder(tuple(sorted(kept)), len(kept) < len(counts))


def _quantities(
    name: str, parser: Parser, values: Floats, forced: bool, codes: list[float] | None
) -> QuantityEncoder | None:
    present = values[~np.isnan(values)]
    has_gaps = len(present) < len(values)
    if not len(present) or (present.min() == present.max() and not has_gaps):
        return None
    if not forced and parser.kind == "number" and identifies_rows(name, present):
        return None
    codes = [] if codes is None else codes + _placeholders(present[~np.isin(present, codes)])
    seen = tuple(sorted(code for code in codes if (values == code).any()))
    days, periods = present[~np.isin(present, seen)], PERIODS if parser.kind == "date" else ()
    periods = tuple(p for p in periods if len(days) and np.ptp(days) >= p and np.ptp(days % p) > 0)
    scaler = Scaler.fit(np.where(np.isin(values, seen), np.nan, values)[:, None])
    unseen = tuple(sorted({*codes} - {*seen}))
    return QuantityEncoder(parser, replace(scaler, bend=BOUND), has_gaps, periods, seen, unseen)


def _placeholders(values: Floats) -> list[float]:
    """Return the values that repeat, and lie far beyond either end of all the others."""
    sample = values[:: 1 + len(values) // 20_000]
    finite = sample[np.isfinite(sample)].clip(-1e300, 1e300)
    distinct, counts = np.unique(finite, return_counts=True)
    if len(distinct) < 3:
        return []
    total, gaps = counts.sum(), np.diff(distinct)
    repeats = counts >= max(3, 0.001 * total)

    def cuts(end: slice) -> list[int]:
        common = int((counts[end] >= 0.05 * total).argmax())
        start = common if counts[end][:common].sum() <= 0.01 * total else 0
        near = {*range(8), *range(start, start + 8)}
        wide = near.intersection(np.flatnonzero(gaps[end] > 2 * gaps.min()).tolist())
        return [0, *(last + 1 for last in sorted(wide) if repeats[end][: last + 1].any())]

    is_nines = distinct[0] in [1 - 10**digits for digits in range(2, 12)]
    choices = [distinct[:1]] if repeats[0] and is_nines and distinct[1] >= 0 else []
    for low, high in itertools.product(cuts(np.s_[:]), cuts(np.s_[::-1])):
        stop = len(distinct) - high
        if stop - low < 2 or not (low or high):
            continue
        rest, shares = distinct[low:stop], counts[low:stop].cumsum() / counts[low:stop].sum()
        span = np.ptp(rest[np.searchsorted(shares, [0.05, 0.95])]) or np.ptp(rest)
        distances = [gaps[end - 1] for end in (low, stop) if 0 < end < len(distinct)]
        if min(distances) > span * (2 if len(rest) >= 8 else 15):
            choices.append(distinct[((distinct < rest[0]) | (distinct > rest[-1])) & repeats])
    best = max(choices, key=lambda codes: (np.abs(codes).max(), len(codes)), default=np.zeros(0))
    return list(best.tolist())
