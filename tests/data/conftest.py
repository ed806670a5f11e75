import itertools

import numpy as np
import pytest

from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.reading import read_table


@pytest.fixture
def write(tmp_path):
    """Write text or bytes to a new file called `name`, and return its path."""
    folders = itertools.count()

    def write(content, name="party.csv", encoding="utf-8"):
        path = tmp_path / str(next(folders)) / name
        path.parent.mkdir()
        path.write_bytes(content.encode(encoding) if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read(write):
    """Read text as a file."""
    return lambda content, **options: read_table(write(content), ReadOptions(**options))


@pytest.fixture
def column(read):
    """Read cells as the column `v` of a file."""

    def column(cells, separator=",", **options):
        rows = [f'{row}{separator}"{cell}"' for row, cell in enumerate(cells)]
        return read("\n".join([f"id{separator}v", *rows]), **options)

    return column


@pytest.fixture
def fit():
    """Fit a preprocessor to `rows` of a table, or to all of them."""

    def fit(table, rows=None, **options):
        rows = np.arange(len(table)) if rows is None else np.array(rows)
        return Preprocessor.fit(table, rows, ReadOptions(**options))

    return fit


@pytest.fixture
def first_layout():
    """A fit as format 1 stored it: numbers `v` from 4 to 16, and 150 categories `w`."""
    scaler = {"centre": 10, "spread": 3, "low": 4, "high": 16, "mean": 0, "deviation": 0.5}
    number = {
        "parser": {"kind": "number", "decimal": None, "order": None},
        "scaler": {key: [float(value)] for key, value in scaler.items()},
        "flags_missing": True,
        "periods": [],
        "placeholders": [-9999.0],
        "blanks": [],
    }
    words = {"categories": [f"c{index}" for index in range(150)], "has_rest": False}
    description = [["v", "number", ""], ["w", "category", ""]]
    state = {"format": 1, "array": None, "description": description, "notes": []}
    return Preprocessor.from_state(state | {"columns": [["v", number], ["w", words]]})
