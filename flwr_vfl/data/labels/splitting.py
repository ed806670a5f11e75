"""Splitting the labelled rows into training, validation and test rows."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.errors import InputError

TRAIN, VALIDATION, TEST = 0, 1, 2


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
