"""Data that becomes a plain table as a whole: an event log, or nothing but an image for each row.

A source is a dataclass, stored as its fields. ``plain`` returns that table, ``options`` says how to
read it, ``describe`` lists its columns for the owner, and ``check`` examines rows to score.
"""

from flwr_vfl.data.cells import Rows
from flwr_vfl.data.options import ColumnKind, ReadOptions
from flwr_vfl.data.table import Table
from flwr_vfl.errors import InputError
from flwr_vfl.kinds.images import Pixels, holds_images
from flwr_vfl.kinds.summaries import Summary

Source = Summary | Pixels


def fit_source(
    table: Table, rows: Rows, kinds: dict[str, ColumnKind], options: ReadOptions
) -> Source | None:
    """Return the source fitted to the training `rows`, or None if `table` is plain already."""
    if table.array is None and "raw" in kinds.values():
        raise InputError(
            f"{table.name}: only an array can be 'raw'. Save the features with "
            "numpy.savez(path, id=ids, x=features), or give the column another kind.",
            key="columns",
        )
    if table.array is not None and options.image_encoder:
        raise InputError(
            f"{table.name}: 'image_encoder' reads image files, and this is an array. Save the "
            "images in a folder, named by id, or leave the key out.",
            key="image_encoder",
        )
    if table.events is not None:
        return Summary.fit(table, rows, kinds, options)
    used = [name for name in table.columns if kinds.get(name) != "ignore"]
    if len(used) != 1 or options.image_encoder:
        return None
    name, training = used[0], table.take(rows)
    is_image = kinds[name] == "image" if name in kinds else holds_images(training.columns[name])
    return Pixels.fit(training, name, is_alone=True) if is_image else None
