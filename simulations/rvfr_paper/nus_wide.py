"""Read NUS-WIDE (Chua et al., 2009) from its published label, feature and tag archives."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flwr_vfl.errors import InputError
from simulations.rvfr_paper.samples import Samples

# The paper names only the first. The five are the usual choice in work on vertical learning.
CLASSES = ("buildings", "grass", "animal", "water", "person")
# Colour moments come first, because with four parties G1 holds 225 columns.
FEATURES = {
    "Normalized_CM55": 225,
    "Normalized_CH": 64,
    "Normalized_CORR": 144,
    "Normalized_EDH": 73,
    "Normalized_WT": 128,
    "Tags1k": 1000,
}


def load_nus_wide(folder: Path) -> tuple[Samples, Samples]:
    """Return the training and test rows that have exactly one of the five classes.

    A row is 634 image features, then 1,000 tags. The archives may be unpacked anywhere in `folder`.
    """
    return _load(folder, "Train"), _load(folder, "Test")


def _load(folder: Path, part: str) -> Samples:
    first = _read(folder, f"Labels_{CLASSES[0]}_{part}.txt", 1)
    others = [_read(folder, f"Labels_{name}_{part}.txt", 1, len(first)) for name in CLASSES[1:]]
    labels = np.hstack([first, *others])
    single = labels.sum(1) == 1
    blocks = [
        _read(folder, f"{part}_{name}.dat", columns, len(labels))[single]
        for name, columns in FEATURES.items()
    ]
    return Samples(np.hstack(blocks), np.array(CLASSES)[labels[single].argmax(1)])


def _read(folder: Path, name: str, columns: int, rows: int | None = None) -> NDArray[Any]:
    path = min(folder.rglob(name), default=None)
    if path is None:
        raise InputError(
            f"There is no {name} under {folder}. Unpack NUS-WIDE's Groundtruth, Low_Level_Features "
            "and Tags archives there, or leave the data set out with --only."
        )
    try:
        values = pd.read_csv(path, sep=r"\s+", header=None, dtype=np.float32).to_numpy()
    except ValueError as error:
        raise InputError(f"{path} is not a table of numbers: {error}") from error
    expected = (rows or len(values), columns)
    if values.shape != expected or np.isnan(values).any():
        raise InputError(
            f"{path} should hold {expected[0]:,} full rows of {columns:,} numbers. Unpack it again."
        )
    return values
