"""Reading sources whose columns have types: Parquet files and DataFrames."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from flwr_vfl.data import cells
from flwr_vfl.data.cells import Column
from flwr_vfl.data.limits import Limits
from flwr_vfl.data.names import fold
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sheet import Sheet, verbatim_flags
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
        pandas_meta = json.loads((file.schema_arrow.metadata or {}).get(b"pandas", "{}"))
    sheet = Sheet(name, [], [], np.arange(1, meta.num_rows + 1))
    size = 0
    # Text is read as a dictionary, so that its unpacked size is known before it is unpacked.
    with pyarrow.parquet.ParquetFile(path, read_dictionary=headers) as file:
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
        _add(sheet, headers[position], to_arrow(frame.iloc[:, position]), verbatim)
    for level, header in enumerate(frame.index.names):
        if _is_needed(header or "", sheet, options):
            values = to_arrow(frame.index.get_level_values(level))
            _add(sheet, str(header or ""), values, True, first=True)
    return sheet


def to_arrow(values: Any) -> Any:
    """Convert a Series, an array or a list. Values of mixed types become text."""
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        absent = (None, "nan", "<NA>", "NaT")
        words = (None if value is None else str(value) for value in values)
        return pa.array([None if word in absent else word for word in words], pa.large_string())


def to_column(values: Any, verbatim: bool) -> Column | None:
    """Convert Arrow values of any flat type, or return None for lists, records and bytes."""
    if pa.types.is_dictionary(values.type):
        text = pa.types.is_string(values.type.value_type)
        values = values.cast(pa.large_string() if text else values.type.value_type)
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    kind = values.type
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


def _is_needed(index_name: object, sheet: Sheet, options: ReadOptions) -> bool:
    wanted = {fold(name) for name in options.verbatim_columns} - set(map(fold, sheet.headers))
    return index_name is not None and fold(str(index_name)) in wanted


def _unpacked_size(chunk: Any) -> int:
    if pa.types.is_dictionary(chunk.type) and pa.types.is_string(chunk.type.value_type):
        return int(pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0)
    return int(chunk.nbytes)
