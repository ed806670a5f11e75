"""Reading sources whose columns have types: Parquet files and DataFrames."""

import contextlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Column
from flwr_vfl.data.names import fold
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.limits import Limits
from flwr_vfl.data.sources.sheet import Sheet, verbatim_flags
from flwr_vfl.errors import InputError


def read_parquet(path: Path, options: ReadOptions, name: str) -> Sheet:
    """Read a Parquet file, one column at a time."""
    limits = Limits(name, options)
    with pyarrow.parquet.ParquetFile(path) as file:
        meta, headers = file.metadata, file.schema_arrow.names
        limits.rows(meta.num_rows)
        limits.columns(meta.num_columns)
        stored = sum(meta.row_group(i).total_byte_size for i in range(meta.num_row_groups))
        limits.size(max(stored, 8 * meta.num_rows * meta.num_columns))
        flat = [f.name for f in file.schema_arrow if not _is_nested(f.type)]
        pandas_meta = json.loads((file.schema_arrow.metadata or {}).get(b"pandas", "{}"))
    sheet = Sheet(name, [], [], np.arange(1, meta.num_rows + 1))
    size = 0
    # Text is read as a dictionary, so that its unpacked size is known before it is unpacked.
    with pyarrow.parquet.ParquetFile(path, read_dictionary=flat) as file:
        for header, verbatim in zip(headers, verbatim_flags(headers, options), strict=True):
            values = file.read([header], use_threads=False).column(0)
            limits.size(size := size + sum(map(_unpacked_size, values.chunks)))
            if header == "__index_level_0__":
                _add(sheet, "", values, True, first=True)
            else:
                _add(sheet, header, values, verbatim)
    for index in pandas_meta.get("index_columns", []):
        # pandas stores an index of evenly spaced integers as a description, not as a column.
        if isinstance(index, dict) and _is_needed(index.get("name"), sheet, options):
            steps = range(index["start"], index["stop"], index["step"])
            if len(steps) == meta.num_rows:
                _add(sheet, str(index["name"]), pa.array(steps), True)
    return sheet


def read_frame(frame: Any, options: ReadOptions, name: str) -> Sheet:
    """Read a pandas DataFrame. Its index counts as a column if the id names it."""
    Limits(name, options).rows(len(frame))
    Limits(name, options).columns(frame.shape[1])
    headers = [" ".join(map(str, h)) if isinstance(h, tuple) else str(h) for h in frame.columns]
    sheet = Sheet(name, [], [], np.arange(1, len(frame) + 1))
    for position, verbatim in enumerate(verbatim_flags(headers, options)):
        series = frame.iloc[:, position]
        if fold(headers[position]) in map(fold, options.id_columns):
            _check_precision(series, name)
        _add(sheet, headers[position], to_arrow(series), verbatim)
    for level, header in enumerate(frame.index.names):
        if _is_needed(header or "", sheet, options):
            values = to_arrow(frame.index.get_level_values(level))
            _add(sheet, str(header or ""), values, True, first=True)
    return sheet


def to_arrow(values: Any) -> Any:
    """Convert a Series, an array or a list. Values of mixed types become text."""
    categories = getattr(getattr(values, "dtype", None), "categories", None)
    if categories is not None and str(categories.dtype).startswith("interval"):
        # The bins of pandas.cut, spelt as pandas prints them.
        values = values.astype(object)
    with contextlib.suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):
        return pa.array(values, from_pandas=True)
    absent = (b"None", b"nan", b"<NA>", b"NaT")
    words = (str(value).encode(errors="backslashreplace") for value in values)
    return pa.array([None if word in absent else word for word in words], pa.large_string())


def to_column(values: Any, verbatim: bool) -> Column | None:
    """Convert Arrow values of any flat type, or return None for lists, records and bytes."""
    if pa.types.is_dictionary(values.type):
        values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        categories = values.dictionary
        text = pa.types.is_string(categories.type)
        values = (categories.cast(pa.large_string()) if text else categories).take(values.indices)
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    kind = values.type
    if str(getattr(kind, "value_type", "")).endswith("string") and not verbatim:
        return pc.binary_join(values.cast(pa.list_(pa.string())), "|").fill_null("")
    if pa.types.is_duration(kind):
        per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[kind.unit]
        return values.cast(pa.int64()).to_numpy(zero_copy_only=False) / per_second
    exact = pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and kind.scale == 0)
    if exact or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if not (exact and (verbatim or (np.abs(numbers) >= cells.LARGEST_EXACT).any())):
            return np.array(numbers)  # A copy, so that the caller's later edits do not reach it.
    if pa.types.is_boolean(kind):
        values = pc.if_else(values, "True", "False")
    elif isinstance(kind, pa.BaseExtensionType):
        values = pa.array([None if value is None else str(value) for value in values.to_pylist()])
    try:
        text = values.cast(pa.large_string()).fill_null("")
    except pa.ArrowException:
        return None
    if pa.types.is_timestamp(kind):
        return pc.replace_substring_regex(text, r"( 00:00:00)?(\.0+)?$", "")
    return text


def _add(sheet: Sheet, header: str, values: Any, verbatim: bool, first: bool = False) -> None:
    column = to_column(values, verbatim)
    if column is None and verbatim:
        raise InputError(
            f"{sheet.name}: the column '{header}' holds {values.type}. Store text or numbers there."
        )
    if column is None:
        sheet.notes.append(f"Column '{header}' is left out: it holds {values.type}.")
        return
    position = 0 if first else len(sheet.columns)
    sheet.headers.insert(position, header)
    sheet.columns.insert(position, column)


def _check_precision(ids: Any, name: str) -> None:
    if ids.dtype == np.float32 and ids.abs().max() > 2**24:
        raise InputError(
            f"{name}: the ids are float32 numbers, which rounds their last digits. Read the id "
            "column again as text."
        )


def _is_needed(index_name: object, sheet: Sheet, options: ReadOptions) -> bool:
    wanted = {fold(name) for name in options.verbatim_columns} - set(map(fold, sheet.headers))
    return index_name is not None and fold(str(index_name)) in wanted


def _is_nested(kind: Any) -> bool:
    return bool(pa.types.is_nested(getattr(kind, "storage_type", kind)))


def _unpacked_size(chunk: Any) -> int:
    if pa.types.is_dictionary(chunk.type) and pa.types.is_string(chunk.type.value_type):
        return int(pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0)
    return int(chunk.nbytes)
