"""Rows to score that come as a plain list: of ids, or of a dict of cells for each row."""

from collections.abc import Mapping
from numbers import Integral

import numpy as np
import pandas as pd

from flwr_vfl.errors import InputError


def as_source(rows: object, id_columns: tuple[str, ...]) -> object:
    """Return such a list as a DataFrame, and anything else as it is.

    Text and whole numbers are ids, and so are tuples for an id of several columns. Floats and
    nested lists remain the values of a bare array.
    """
    if (
        not isinstance(rows, list | pd.Series | pd.Index | np.ndarray)
        or getattr(rows, "ndim", 1) != 1
    ):
        return rows
    items = list(rows)
    if items and all(isinstance(item, Mapping) for item in items):
        return pd.DataFrame(items, dtype=object)
    is_composite = len(id_columns) > 1
    if items and not is_composite and not any(isinstance(i, str | Integral) for i in items):
        return rows
    cells = [item if isinstance(item, tuple | list) else [item] for item in items]
    if any(len(parts) != len(id_columns) for parts in cells):
        raise InputError(
            f"An id has {len(id_columns)} part(s) here: {', '.join(id_columns)}. Give that many "
            "for each row, or give a DataFrame."
        )
    return pd.DataFrame(cells, columns=list(id_columns), dtype=object)
