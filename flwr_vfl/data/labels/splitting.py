"""Splitting the labelled rows into training, validation and test rows."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.errors import InputError

TRAIN, VALIDATION, TEST = 0, 1, 2
PARTS = {"train": TRAIN, "validation": VALIDATION, "test": TEST}


def split_rows(
    count: int, strata: NDArray[np.integer] | None, validation: float, test: float, key: bytes
) -> NDArray[np.int8]:
    """Assign each row to `TRAIN`, `VALIDATION` or `TEST`.

    Parameters
    ----------
    count : int
        The number of rows.
    strata : ndarray of shape (count,), optional
        Each row's class. Every class is split in the same shares, and keeps a training row.
    validation, test : float
        The shares to hold out. A share above zero gets at least one row, if one can be spared.
    key : bytes
        Decides the draw.
    """
    if not (validation >= 0 and test >= 0 and validation + test < 1):
        raise InputError(
            f"The validation and test shares are {validation:g} and {test:g}. Neither may be "
            "negative, and their sum must stay below 1 to leave rows for training."
        )
    classes = np.zeros(count, np.intp) if strata is None else np.unique_inverse(strata)[1]
    # A hash, unlike a library's generator, gives the same draw in every version.
    draw = np.frombuffer(hashlib.shake_256(key).digest(8 * count), "<u8")
    order = np.lexsort((draw, classes))
    sizes = np.bincount(classes)
    rank = np.arange(count) - np.repeat(np.cumsum(sizes) - sizes, sizes)

    reserved = 1 if validation > 0 and (sizes - 1).sum() > 1 else 0
    tested = _apportion(sizes, test, sizes - 1, reserved)
    validated = _apportion(sizes, validation, sizes - 1 - tested, 0)
    split = np.full(count, TRAIN, np.int8)
    split[order[rank < np.repeat(tested + validated, sizes)]] = VALIDATION
    split[order[rank < np.repeat(tested, sizes)]] = TEST
    return split


def split_by_date(dates: NDArray[np.float64], validation: float, test: float) -> NDArray[np.int8]:
    """Make the latest rows `TEST`, those before them `VALIDATION`, and the earliest `TRAIN`.

    Rows of one date stay together, so each part comes only as near to its share as that allows.
    """
    distinct, which, counts = np.unique(dates, return_inverse=True, return_counts=True)
    held_out = [(part, share) for part, share in ((TEST, test), (VALIDATION, validation)) if share]
    if len(distinct) <= len(held_out):
        raise InputError(
            f"The split column has {len(distinct)} different date(s), and a split by date needs "
            f"{len(held_out) + 1}, one for each part. Name a column of finer dates, or of train, "
            "validation and test."
        )
    before = np.cumsum(counts) - counts
    parts, end, left = np.full(len(distinct), TRAIN, np.int8), len(distinct), len(dates)
    for position, (part, share) in enumerate(held_out):
        starts = np.arange(len(held_out) - position, end)
        start = starts[np.abs(left - before[starts] - share * len(dates)).argmin()]
        parts[start:end], end, left = part, start, before[start]
    return parts[which]


def periods(dates: NDArray[np.float64], split: NDArray[np.int8]) -> dict[str, list[str]]:
    """Return the first and the last day of each part that has rows."""
    days = np.floor(dates).astype("datetime64[D]")
    held = {name: days[split == part] for name, part in PARTS.items()}
    return {name: [str(own.min()), str(own.max())] for name, own in held.items() if len(own)}


def _apportion(
    sizes: NDArray[np.intp], share: float, spare: NDArray[np.intp], reserved: int
) -> NDArray[np.intp]:
    """Return the rows each class gives: largest remainders first, never more than `spare`."""
    exact = sizes * share
    total = min(max(round(exact.sum()), int(share > 0)), int(spare.sum()) - reserved)
    given: NDArray[np.intp] = np.minimum(exact.astype(np.intp), spare)
    while (short := total - given.sum()) > 0:
        able = np.flatnonzero(given < spare)
        given[able[np.argsort((given - exact)[able], kind="stable")[:short]]] += 1
    if short < 0:
        given[given.argmax()] += short
    return given
