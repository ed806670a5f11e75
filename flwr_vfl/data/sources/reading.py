"""Reading any supported source into a `Table`."""

import os
import sys
import zipfile
import zlib
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import pyarrow as pa

from flwr_vfl.data.names import looks_like_id
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.arrays import array_table, read_npz, split_pair
from flwr_vfl.data.sources.delimited import read_delimited
from flwr_vfl.data.sources.frames import read_frame, read_parquet
from flwr_vfl.data.sources.sheet import Sheet, build_table
from flwr_vfl.data.table import Table
from flwr_vfl.errors import InputError
from flwr_vfl.kinds.events import read_log
from flwr_vfl.kinds.images import find_images, read_folder

_LONGEST_NAME = 255
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as plain .xlsx or CSV",
    b"\x93NUMPY": "one array without ids. Save it with numpy.savez(path, id=ids, x=features)",
    b"%PDF": "a PDF. Export the table as CSV",
    b"BZh91AY": "compressed with bzip2. Unpack it, or compress it with gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or compress it with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or compress it with gzip",
}
# What the formats' libraries raise for a file that is cut short or corrupt.
_DAMAGE = (OSError, EOFError, zlib.error, zipfile.BadZipFile, pa.ArrowException, ParseError)


def read_table(source: object, options: ReadOptions, *, name: str = "") -> Table:
    """Read a file, a folder of images, a DataFrame, (ids, array), an array, a tensor or a Dataset.

    A file's format is told from its content. The ids of a bare array are its row numbers. Messages
    call a source that is not a file `name`. A `Table` is returned as it is.
    """
    folder, read = Path(), source
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        folder, read = path.parent, _read_file(path, options, str(source))
    elif is_pandas(source, "DataFrame"):
        read = read_frame(source, options, name or "the DataFrame")
    elif is_dataset(source):
        read = _read_dataset(source, options, name or "the Dataset")
    if isinstance(read, Sheet):
        read = read_log(read, options) if options.time else build_table(read, options)
    elif not isinstance(read, Table):
        read = array_table(*split_pair(source, name or "the array"), options, name or "the array")
    read.options = options
    return find_images(read, folder)


def is_pandas(source: object, kind: str) -> bool:
    """Tell whether `source` is a pandas `kind`, without importing pandas to find out."""
    return "pandas" in sys.modules and isinstance(source, getattr(sys.modules["pandas"], kind))


def is_dataset(source: object) -> bool:
    """Tell whether `source` is a table that converts itself, as a Hugging Face Dataset does."""
    return hasattr(source, "to_pandas")


def _read_dataset(source: Any, options: ReadOptions, name: str) -> Sheet:
    frame = source.to_pandas()
    # It has no index, and the vertical partitions of flwr-datasets share their order of rows.
    numbered = options.id == "id" and not any(looks_like_id(str(c)) for c in frame.columns)
    sheet = read_frame(frame.rename_axis("id") if numbered else frame, options, name)
    if numbered:
        sheet.notes.append("There is no id column, so the rows' numbers are the ids.")
    return sheet


def _read_file(path: Path, options: ReadOptions, name: str) -> Sheet | Table:
    try:
        if len(os.fsencode(path.name)) > _LONGEST_NAME:
            raise InputError(f"{name:.80}...: no file has so long a name. Check the path.")
        if path.is_dir():
            return read_folder(path, options, name)
        if not path.is_file():
            cause = "it is a device" if path.exists() else "there is no such file"
            raise InputError(f"{name}: {cause}. Check the path.")
        with path.open("rb") as stream:
            start = stream.read(8)
        for magic, problem in _UNSUPPORTED.items():
            if start.startswith(magic):
                raise InputError(f"{name}: it is {problem}.")
        if start.startswith(b"PAR1\x15") or path.suffix.lower() in (".parquet", ".pq"):
            return read_parquet(path, options, name)
        if start.startswith((b"PK\x03\x04", b"PK\x05\x06")) or path.suffix.lower() == ".npz":
            return _read_archive(path, options, name)
        return read_delimited(path, options, name)
    except PermissionError:
        raise InputError(f"{name}: you may not read it. Check its permissions.") from None
    except MemoryError:
        raise  # Arrow's is one of its own errors too.
    except _DAMAGE as error:
        raise _damaged(name, error) from None


def _read_archive(path: Path, options: ReadOptions, name: str) -> Sheet | Table:
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    try:
        if "[Content_Types].xml" in members:
            from flwr_vfl.data.sources.excel import read_excel  # openpyxl is slow to import.

            return read_excel(path, options, name)
        if all(member.endswith(".npy") for member in members):
            return read_npz(path, options, name)
    except (ValueError, KeyError, IndexError, TypeError) as error:
        raise _damaged(name, error) from None
    raise InputError(
        f"{name}: it is a zip archive, but neither .xlsx nor .npz. Unpack it, or save it as CSV."
    )


def _damaged(name: str, error: Exception) -> InputError:
    reason = " ".join(str(error).split())[:200].rstrip(".")
    return InputError(f"{name}: it is damaged or cut short ({reason}). Export or copy it again.")
