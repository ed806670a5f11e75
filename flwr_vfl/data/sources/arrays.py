"""Reading arrays: ``.npz`` files, NumPy arrays, tensors and torch Datasets."""

import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.data.names import Names, listing
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.frames import to_arrow, to_column
from flwr_vfl.data.sources.limits import Limits
from flwr_vfl.data.sources.sheet import Sheet, build_table
from flwr_vfl.data.table import Table
from flwr_vfl.errors import InputError


def read_npz(path: Path, options: ReadOptions, name: str) -> Table:
    """Read the arrays ``id`` and ``x``. The ids may also go by the name in `options`."""
    limits = Limits(name, options)
    limits.archive(path)
    with zipfile.ZipFile(path) as archive:
        stored = [member.removesuffix(".npy") for member in archive.namelist()]
        names = Names(stored, name)
        key, features = names.find(options.id_columns[0]) or names.find("id"), names.find("x")
        if key is None or (features is None and len(stored) > 1):
            raise InputError(
                f"{name}: it needs the arrays 'id' and 'x', and has {listing(stored) or 'none'}. "
                "Save it with numpy.savez(path, id=ids, x=features)."
            )
        ids = _load(archive, key, limits)
        array = None if features is None else _load(archive, features, limits)
    return array_table(ids, array, options, name)


def split_pair(source: Any, name: str) -> tuple[Any, NDArray[Any]]:
    """Return the ids and the values of ``(ids, array)``. A bare array's ids are row numbers."""
    if isinstance(source, tuple) and len(source) == 2:
        return source[0], to_array(source[1], name)
    array = to_array(source, name)
    return np.arange(len(array)), array


def to_array(source: Any, name: str) -> NDArray[Any]:
    """Convert an array, a tensor, a sparse matrix, a list or a Dataset, without importing torch."""
    if any(base.__name__ == "Dataset" for base in type(source).__mro__):
        streams = any(base.__name__ == "IterableDataset" for base in type(source).__mro__)
        items = source if streams else (source[row] for row in range(len(source)))
        # A Dataset usually yields (features, label).
        source = [_plain(item[0] if isinstance(item, tuple | list) else item) for item in items]
    try:
        array = np.asarray(_plain(source))
    except ValueError:
        raise InputError(f"{name}: its rows differ in shape. Give them all one shape.") from None
    if array.ndim == 0:
        raise InputError(
            f"{name}: cannot read an object of type {type(source).__name__}. Pass a path, a "
            "DataFrame, an array, (ids, array) or a torch Dataset."
        )
    return array


def id_sheet(ids: Any, count: int | None, name: str) -> Sheet:
    """Return a sheet of just the column ``id``, or of ``id``, ``id 2``... for a composite key."""
    ids = np.array(ids, dtype=object) if isinstance(ids, list | tuple) else to_array(ids, name)
    if ids.ndim > 2 or count not in (None, len(ids)):
        raise InputError(
            f"{name}: the ids have shape {ids.shape}"
            f"{'' if count is None else f' and there are {count:,} rows'}. Give one id per row."
        )
    parts = [ids] if ids.ndim == 1 else list(ids.T)
    columns = [
        to_column(to_arrow(part.astype(part.dtype.newbyteorder("="))), True) for part in parts
    ]
    if not columns or any(column is None for column in columns):
        raise InputError(f"{name}: the ids are neither text nor numbers. Convert them to text.")
    headers = ["id"] + [f"id {position + 1}" for position in range(1, len(parts))]
    return Sheet(name, headers, list(columns), np.arange(1, len(ids) + 1))


def array_table(ids: Any, array: NDArray[Any] | None, options: ReadOptions, name: str) -> Table:
    """Return a table whose features are `array`: [N], [N, D], or images with 3 or 4 axes."""
    if array is not None:
        if not 1 <= array.ndim <= 4 or 0 in array.shape[1:]:
            raise InputError(
                f"{name}: the features have shape {array.shape}. Give rows of numbers [N, D], or "
                "images [N, H, W], [N, H, W, C] or [N, C, H, W]."
            )
        array = _numeric(array[:, None] if array.ndim == 1 else array, name)
        Limits(name, options).columns(array.shape[1] if array.ndim == 2 else 1)
    sheet = id_sheet(ids, None if array is None else len(array), name)
    Limits(name, options).rows(len(sheet.lines))
    table = build_table(sheet, options.model_copy(update={"id": tuple(sheet.headers)}))
    table.array = array
    return table


def _plain(value: Any) -> Any:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    return value.toarray() if hasattr(value, "toarray") else value


def _numeric(array: NDArray[Any], name: str) -> NDArray[Any]:
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind == "O":
        try:
            return array.astype(np.float64)
        except (TypeError, ValueError):
            pass
    raise InputError(
        f"{name}: the array holds {array.dtype.name}, not real numbers. Use a DataFrame or a CSV "
        "file for text and dates."
    )


def _load(archive: zipfile.ZipFile, key: str, limits: Limits) -> NDArray[Any]:
    with archive.open(f"{key}.npy") as stream:
        layout = np.lib.format
        first = layout.read_magic(stream) == (1, 0)
        read_header = layout.read_array_header_1_0 if first else layout.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        if dtype.hasobject:
            raise InputError(
                f"{limits.name}: the array '{key}' holds Python objects, which are unsafe to load. "
                "Save ids with .astype(str) and features with .astype('float32')."
            )
        # NumPy allocates what the header claims before it reads any data.
        limits.size(math.prod(shape) * dtype.itemsize)
        limits.rows(shape[0] if shape else 0)
        stream.seek(0)
        return layout.read_array(stream, allow_pickle=False)
