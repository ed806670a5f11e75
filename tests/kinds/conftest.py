import numpy as np
import pytest

from flwr_vfl.clients.settings import PartySettings
from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.data.sources.reading import read_table


@pytest.fixture
def read():
    return lambda source, **keys: read_table(source, PartySettings(**keys))


@pytest.fixture
def fit(read):
    """Read a source, and return its table and a preprocessor that has been stored and loaded."""

    def fit(source, rows=None, **keys):
        table = read(source, **keys)
        rows = np.arange(len(table)) if rows is None else rows
        return table, Preprocessor.from_state(Preprocessor.fit(table, rows, table.options).state())

    return fit
