"""Reading CSV and its relatives: from bytes to text, and from the text's rows to a sheet."""

import gzip
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
from bs4 import UnicodeDammit

from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.dialect import detect_dialect
from flwr_vfl.data.sources.limits import Limits
from flwr_vfl.data.sources.records import parse_records
from flwr_vfl.data.sources.sheet import Sheet
from flwr_vfl.errors import InputError

# The dialect is told from this many bytes, and the rest of the line in which they end.
_SAMPLE_BYTES = 500_000


def read_delimited(path: Path, options: ReadOptions, name: str) -> Sheet:
    """Read a text file, gzipped or not."""
    limits = Limits(name, options)
    limits.size(path.stat().st_size)
    if (content := path.read_bytes()).startswith(b"\x1f\x8b"):
        limits.gzipped(path)
        content = gzip.decompress(content)
    content, is_guess = _as_utf_8(content, options.encoding, name)
    end = next(re.compile(rb"[^\r\n]*").finditer(content, _SAMPLE_BYTES)).end()
    limits.line(end - _SAMPLE_BYTES)
    dialect = detect_dialect(content[: end + 1].decode().lstrip("\ufeff"), options, name)
    limits.columns(len(dialect.headers))
    builders, lines = parse_records(content, dialect, limits)
    del content
    columns = [builder.finish() for builder in builders]
    if (np.diff(lines) < 0).any():
        columns, lines = [column.take(lines.argsort()) for column in columns], np.sort(lines)
    sheet = Sheet(name, dialect.headers, columns, lines, "line", dialect.separator, dialect.padded)
    if dialect.titles:
        sheet.notes.append(f"The header is on line {dialect.header_line}. Lines above are skipped.")
    if is_guess:
        sheet.notes.append("It is not UTF-8, so is read as Windows-1252. If wrong, set 'encoding'.")
        sheet.guessed_encoding = True
    pa.default_memory_pool().release_unused()
    return sheet


def _as_utf_8(content: bytes, encoding: str | None, name: str) -> tuple[bytes, bool]:
    """Return the text, and whether nothing but a failure of UTF-8 speaks for its encoding."""
    if encoding is not None:
        try:
            return content.decode(encoding).encode(), False
        except UnicodeError:
            raise InputError(
                f"{name}: it is not valid {encoding} text. Save it as UTF-8, or correct the option "
                "'encoding'.",
                key="encoding",
            ) from None
    # The library takes an empty file for a failure.
    decoded = UnicodeDammit(content or b"\n", user_encodings=["utf-8", "cp1252"])
    text, found = decoded.unicode_markup or "", decoded.original_encoding or ""
    is_known = found.startswith(("utf-8", "cp1252")) or found == decoded.detector.sniffed_encoding
    if not is_known or (text and decoded.contains_replacement_characters) or "\0" in text:
        raise InputError(
            f"{name}: it is not a text file, or is in another encoding. Save it as UTF-8, name its "
            "encoding with the option 'encoding', or use Parquet, Excel (.xlsx) or .npz.",
            key="encoding",
        )
    return text.encode(), found == "cp1252"
