"""Reading CSV and its relatives block by block.

Arrow parses the blocks that hold one regular row per line. Any other block goes through the `csv`
module, which is slower but knows the line of every row.
"""

import csv
import gzip
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from flwr_vfl.data import cells
from flwr_vfl.data.cells import ColumnBuilder, Rows, Text
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.dialect import Dialect, detect_dialect
from flwr_vfl.data.sources.limits import Limits
from flwr_vfl.data.sources.records import parse_records
from flwr_vfl.data.sources.sheet import Sheet, verbatim_flags
from flwr_vfl.errors import InputError

BLOCK_CHARACTERS = 8_000_000
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_SAMPLE_CHARACTERS = 500_000
# With the limits on columns and on one cell, this bounds the memory that a line can take.
_CHARACTERS_PER_CELL = 100


def read_delimited(path: Path, options: ReadOptions, name: str) -> Sheet:
    """Read a text file, gzipped or not."""
    limits = Limits(name, options)
    limits.size(path.stat().st_size)
    # The limit is global, so it is only ever raised. Cells are measured again later.
    csv.field_size_limit(max(csv.field_size_limit(), options.max_cell_length + 1))
    with _open(path) as stream:
        if isinstance(stream, gzip.GzipFile):
            limits.gzipped(path)
    encoding, is_guess = (options.encoding, False) if options.encoding else _detect(path, name)
    try:
        sheet = _read(path, encoding, limits)
    except UnicodeError:
        raise InputError(
            f"{name}: it is not valid {encoding} text. Save it as UTF-8, or correct the option "
            "'encoding'.",
            key="encoding",
        ) from None
    if is_guess:
        sheet.notes.append(f"The encoding is guessed to be {encoding}. If wrong, set 'encoding'.")
        sheet.guessed_encoding = True
    return sheet


def _detect(path: Path, name: str) -> tuple[str, bool]:
    """Return the file's encoding, and whether it is a guess: not UTF-8, and without a BOM."""
    with _open(path) as stream:
        content = stream.read()  # All of it: the only accented letter may be in the last row.
    match = charset_normalizer.from_bytes(
        content,
        cp_isolation=_ENCODINGS,
        # The library's limit on unusual characters is made for prose, and tables exceed it.
        threshold=math.inf,
        # A cell that says "charset=..." does not declare the file's encoding.
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise _not_text(name)
    return match.encoding, not match.bom and match.encoding != "utf_8"


def _not_text(name: str) -> InputError:
    return InputError(
        f"{name}: it is not a text file, or is in another encoding. Save it as UTF-8, name its "
        "encoding with the option 'encoding', or use Parquet, Excel (.xlsx) or .npz.",
        key="encoding",
    )


def _open(path: Path) -> gzip.GzipFile | io.BufferedReader:
    with path.open("rb") as stream:
        packed = stream.read(2) == b"\x1f\x8b"
    return gzip.GzipFile(path) if packed else path.open("rb")


class _Source:
    """A text stream that returns whole lines and enforces the limits on size."""

    def __init__(self, stream: io.TextIOWrapper, limits: Limits) -> None:
        self._stream = stream
        self._limits = limits
        self._count = 0

    def block(self, size: int) -> str:
        text = self._stream.read(size)
        self._count += len(text)
        return text + self.line()

    def line(self) -> str:
        options = self._limits.options
        longest = options.max_cell_length + options.max_columns * _CHARACTERS_PER_CELL
        line = self._stream.readline(longest)
        self._count += len(line)
        self._limits.size(self._count)
        if len(line) == longest:
            raise InputError(
                f"{self._limits.name}: a line has more than {longest:,} characters. If that is "
                "intended, raise the limit 'max_cell_length' or 'max_columns'.",
                key="max_cell_length",
            )
        return line


def _read(path: Path, encoding: str, limits: Limits) -> Sheet:
    name, options = limits.name, limits.options
    with io.TextIOWrapper(_open(path), encoding, newline="") as stream:
        sample = _Source(stream, limits).block(_SAMPLE_CHARACTERS).lstrip("\ufeff")
        # Other encodings, read as UTF-16, give one line of CJK characters.
        if "\0" in sample or not (sample.isascii() or re.search("[\r\n]", sample)):
            raise _not_text(name)
        dialect = detect_dialect(sample, options, name)
        limits.columns(len(dialect.headers))
        stream.seek(0)
        source = _Source(stream, limits)
        for _ in range(dialect.last_header_line):
            source.line()
        flags = verbatim_flags(dialect.headers, options)
        builders = [ColumnBuilder(verbatim, options.decimal) for verbatim in flags]
        lines, count = [], 0
        for columns, numbers in _blocks(source, dialect, limits):
            limits.rows(count := count + len(numbers))
            lines.append(numbers)
            for builder, column in zip(builders, columns, strict=True):
                builder.add(column)
    columns = [builder.finish() for builder in builders]
    sheet = Sheet(name, dialect.headers, columns, np.concatenate(lines), "line", dialect.separator)
    sheet.padded = dialect.padded
    if dialect.titles:
        sheet.notes.append(f"The header is on line {dialect.header_line}. Lines above are skipped.")
    pa.default_memory_pool().release_unused()
    return sheet


def _blocks(source: _Source, dialect: Dialect, limits: Limits) -> Iterator[tuple[list[Text], Rows]]:
    """Yield each block's columns and the lines of its rows. There is at least one block."""
    line = dialect.last_header_line + 1
    # Every column costs a few calls per block, so wide files get larger blocks.
    size = min(BLOCK_CHARACTERS * (1 + dialect.width // 1000), 16 * BLOCK_CHARACTERS)
    block = source.block(size)
    while True:
        columns = _parse_regular(block, dialect)
        if columns is None:
            more = iter(source.line, "")
            columns, numbers, line = parse_records(block, more, line, dialect, limits)
        else:
            numbers = np.arange(line, line := line + len(columns[0]))
        yield columns, numbers
        if not (block := source.block(size)):
            return


def _parse_regular(block: str, dialect: Dialect) -> list[Text] | None:
    """Parse a block in which every line is one full row, or return None."""
    last_line = block[block.rfind("\n", 0, -1) + 1 :]
    if dialect.separator == " " or last_line.count('"') % 2:
        return None
    if dialect.padded and re.search(rf'(?:^|[\n{re.escape(dialect.separator)}]) +"', block):
        return None
    names = [str(position) for position in range(dialect.width)]
    # Pieces that fit the processor's cache parse faster. A longer row makes Arrow give up.
    piece = max(2**19, 1000 * dialect.width)
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=piece),
            pyarrow.csv.ParseOptions(delimiter=dialect.separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != block.count("\n") + (not block.endswith("\n")):
        return None
    columns = [column.combine_chunks() for column in table.columns]
    named, surplus = columns[: len(dialect.headers)], columns[len(dialect.headers) :]
    if any(pc.max(pc.binary_length(column)).as_py() for column in surplus):
        return None
    return None if _has_other_rows(named, dialect.headers) else named


def _has_other_rows(columns: list[Text], headers: list[str]) -> bool:
    """Tell whether some row is blank or repeats the header."""
    rows = np.arange(len(columns[0]))
    for column, header in zip(columns, headers, strict=True):
        text = pc.utf8_trim(column.take(rows), " \t\xa0\ufeff")
        rows = rows[cells.mask(pc.is_in(text, pa.array(["", header.strip()])))]
        if not len(rows):
            return False
    return True
