"""Reading sample weights: how many rows each labelled row stands for."""

import numpy as np

from flwr_vfl.data.cells import Floats, Rows
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.conventions import Conventions
from flwr_vfl.data.values.parsing import Parser
from flwr_vfl.errors import InputError

# Beyond this, the lighter rows vanish from a sum in float32.
_WIDEST_RATIO = 1e12
_FEW_EFFECTIVE = 0.1


def read_weights(table: Table, name: str, rows: Rows) -> Floats:
    """Return the weights of the labelled `rows`."""
    parser = Parser("number", Conventions(table, rows).decimal(name))
    every = weights = parser.parse(table, name, rows)
    rule = "Give every labelled row a finite weight of 0 or more."
    if stray := parser.strays(table, name, weights, rows):
        raise InputError(f"{table.name}: {stray}. {rule}")
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        first = np.flatnonzero(bad)[rows[bad].argmin()]
        found = "missing" if np.isnan(weights[first]) else f"{weights[first]:g}"
        raise InputError(
            f"{table.name}: the weight '{name}' is {found} on {table.place(rows[first])}. {rule}"
        )
    kept = weights > 0
    if not kept.any():
        raise InputError(
            f"{table.name}: the weight '{name}' is 0 in every labelled row. Name another column."
        )
    if not kept.all():
        table.note(f"{(~kept).sum():,} rows have a weight of 0 in '{name}' and count for nothing.")
    rows, weights = rows[kept], weights[kept]
    relative = weights / weights.max()
    if relative.min() < 1 / _WIDEST_RATIO:
        raise InputError(
            f"{table.name}: the weight '{name}' runs from {weights.min():g} on "
            f"{table.place(rows[weights.argmin()])} to {weights.max():g} on "
            f"{table.place(rows[weights.argmax()])}, a ratio above {_WIDEST_RATIO:g}. Cap the "
            "largest weights, or set the smallest to 0."
        )
    effective = relative.sum() ** 2 / np.square(relative).sum()
    if effective < _FEW_EFFECTIVE * len(rows):
        table.note(
            f"The weights in '{name}' are so uneven that the {len(rows):,} rows carry as much "
            f"information as {effective:,.0f} equal ones. Consider capping the largest, "
            f"{weights.max():g} on {table.place(rows[weights.argmax()])}."
        )
    return every
