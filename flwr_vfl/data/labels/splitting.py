"""Splitting the labelled rows into training, validation and test rows."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.errors import InputError

TRAIN, VALIDATION, TEST = 0, 1, 2
PARTS = {"train": TRAIN, "validation": VALIDATION, "test": TEST}


def split_by_id(ids: Sequence[str], validation: float, test: float, key: bytes) -> NDArray[np.int8]:
    """Assign each row to `TRAIN`, `VALIDATION` or `TEST` by a keyed hash of its id, or its group.

    Parties see the split. So it depends on no label and on no other row, and the shares are
    met only on average. A table too small to leave two rows for training is all training rows.
    """
    digests = b"".join(hashlib.shake_256(key + text.encode()).digest(4) for text in ids)
    draws = np.frombuffer(digests, "<u4") / 2**32
    split = np.select([draws < test, draws < test + validation], [TEST, VALIDATION], TRAIN)
    return np.asarray(split * ((split == TRAIN).sum() > 1), np.int8)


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
