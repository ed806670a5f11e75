"""Find the rows of an old checkpoint, and the split that it drew by class and by position."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.data.labels.reading import Labels
from flwr_vfl.data.labels.splitting import TEST, TRAIN, VALIDATION
from flwr_vfl.data.table import Table


def old_labels(labels: Labels) -> Labels:
    """Return `labels` without the rows of weight 0, and with dates such as 9999-12-31 as dates."""
    rows = np.flatnonzero(labels.counted)
    taken: dict[str, Any] = {
        name: value.take(rows) if isinstance(value, Table) else value[rows]
        for name, value in vars(labels).items()
        if isinstance(value, Table | np.ndarray)
    }
    return replace(replace(labels, **taken), undated=None)


def old_split(
    count: int, strata: NDArray[np.integer] | None, validation: float, test: float, key: bytes
) -> NDArray[np.int8]:
    """Split each of the `strata` in the same shares."""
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
