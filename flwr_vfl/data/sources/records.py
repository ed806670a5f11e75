"""Parsing the rows below a text file's header with Arrow, and finding the line of each."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from flwr_vfl.data import cells
from flwr_vfl.data.cells import ColumnBuilder, Mask, Rows, Text
from flwr_vfl.data.sources.dialect import Dialect
from flwr_vfl.data.sources.limits import Limits
from flwr_vfl.data.sources.sheet import verbatim_flags
from flwr_vfl.errors import InputError

BLOCK_BYTES = 4_000_000
# With the byte order mark of a second export, and the mark that ends a DOS file.
_PADDING = ' \t\xa0"\ufeff\x1a'
_Parsed = tuple[list[ColumnBuilder], Rows]


def parse_records(content: bytes, dialect: Dialect, limits: Limits) -> _Parsed:
    """Return the columns of the UTF-8 `content`, and the line on which each row starts.

    Blank rows, comments and repetitions of the header are left out. Rows may be out of order.
    """
    header = rb"(?:[^\r\n]*+(?:\r\n?|\n|\Z)){%d}" % dialect.last_header_line
    start, mark = next(re.finditer(header, content)).end(), re.escape(dialect.separator.encode())
    if mark == rb"\ " or (dialect.padded and re.search(rb'[%b\n] +"' % mark, content)):
        # Arrow sees no quote behind padding, and takes each space of a run for a separator.
        padding = rb'(?<![^%b\r\n]) *+("(?:[^"]|"")*+")?' % mark
        content, start = re.sub(padding, rb"\1", content[start:]), 0
    # Every column costs a few calls per block, so wide files get larger blocks.
    size = BLOCK_BYTES * min(1 + dialect.width // 500, 32)
    while True:
        records = _Records(content, start, dialect, limits)
        try:
            return records.parse(size)
        except pa.ArrowInvalid:
            lines = records.lines()
        if (row := records.ragged) is not None:
            raise _ragged(limits.name, lines[row.number - 1], row.actual_columns, dialect)
        limits.line(size)  # A row did not fit in a block.
        size *= 4


class _Records:
    """One pass over the rows, which begin at `start`. Empty lines are not counted among them."""

    def __init__(self, content: bytes, start: int, dialect: Dialect, limits: Limits) -> None:
        self._content, self._start, self._dialect, self._limits = content, start, dialect, limits
        self._skipped: list[int] = []
        self._mended: dict[int, str] = {}
        self.ragged: Any = None

    def parse(self, size: int) -> _Parsed:
        dialect, options = self._dialect, self._limits.options
        flags = verbatim_flags(dialect.headers, options)
        builders = [ColumnBuilder(verbatim, options.decimal) for verbatim in flags]
        kept, surplus, count = [np.zeros(0, bool)], [np.zeros(0, bool)], 0
        for columns in self._blocks(size):
            kept.append(~_is_filler(columns, dialect.headers))
            self._limits.rows(count := count + int(kept[-1].sum()))
            beyond = [cells.matches(column, r"\S") for column in columns[len(flags) :]]
            surplus.append(np.any([np.zeros_like(kept[-1]), *beyond], axis=0))
            for builder, column in zip(builders, columns, strict=False):
                builder.add(column if kept[-1].all() else column.filter(kept[-1]))
        lines = self.lines(sum(map(len, kept)) - len(self._mended) + len(self._skipped))
        lines = np.concatenate([np.delete(lines, self._skipped), lines[list(self._mended)]])
        # An unquoted separator in a row that ends with an empty cell looks like a trailing one.
        if len(long := lines[np.concatenate(surplus)]):
            raise _ragged(self._limits.name, long.min(), dialect.width, dialect)
        return builders, lines[np.concatenate(kept)]

    def lines(self, count: int | None = None) -> Rows:
        """Return the line of each row, quickly if there are `count` of them and as many lines."""
        content, line = self._content, self._dialect.last_header_line + 1
        last = content[max(self._start, len(content) - 4096) :]
        end = len(content) - len(last) + len(last.rstrip(b"\r\n"))
        last_line = content[max(self._start, content.rfind(b"\n", 0, end)) : end]
        if count == _breaks(content, self._start, end) + 1 and not last_line.count(b'"') % 2:
            return np.arange(line, line + count)
        # A quote counts at the start of a cell. One with line breaks must end with its cell, or
        # else two stray quotes would swallow the rows between them.
        mark = re.escape(self._dialect.separator.encode())
        quoted = rb'"(?:[^"\r\n]++|"")*+"|"(?:[^"]++|"")*+"(?= *(?![^%b\r\n]))' % mark
        record = rb'((?:[^"\r\n]++|(?<=[^%b\r\n])"|%b)*+)("?)[\r\n]*+' % (mark, quoted)
        lines = []
        for match in re.compile(record).finditer(content, self._start):
            if match[2]:
                raise InputError(
                    f"{self._limits.name}: a quote opens on line {line} and is not closed "
                    'properly. Close it, and write a quote inside a quoted cell twice ("").'
                )
            if match.end(1) > match.start():
                lines.append(line)
            line += _breaks(content, *match.span())
        return np.array(lines, np.int64)

    def _blocks(self, size: int) -> Iterator[list[Text]]:
        """Yield the columns of the rows of the usual width, and then those of the mended rows."""
        names = [str(position) for position in range(self._dialect.width)]
        options = (
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=size),
            pyarrow.csv.ParseOptions(
                delimiter=self._dialect.separator,
                newlines_in_values=True,
                invalid_row_handler=self._misfit,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        if re.search(rb"[^\r\n]", body := memoryview(self._content)[self._start :]):
            yield from (b.columns for b in pyarrow.csv.open_csv(pa.py_buffer(body), *options))
        if mended := "\n".join(self._mended.values()).encode():
            yield from (b.columns for b in pyarrow.csv.open_csv(pa.py_buffer(mended), *options))

    def _misfit(self, row: Any) -> str:
        """Tell Arrow what to do with a row of another width."""
        separator, width = self._dialect.separator, self._dialect.width
        text = row.text.strip(_PADDING + separator)
        if len(self._dialect.headers) <= row.actual_columns < width:
            # It lacks only the separators with which the other rows end.
            self._mended[row.number - 1] = row.text + separator * (width - row.actual_columns)
        elif text and (separator in text or not text.startswith("#")):
            self.ragged = self.ragged or row
            return "error"
        self._skipped.append(row.number - 1)
        return "skip"


def _ragged(name: str, line: int, count: int, dialect: Dialect) -> InputError:
    width = len(dialect.headers)
    fix = (
        f"Put quotes around any cell that contains {dialect.separator!r}."
        if count > width
        else "Add the missing cells, or remove the line if it is not a row of data."
    )
    return InputError(
        f"{name}: line {line} has {count} cell{'s' if count > 1 else ''}, but the header on line "
        f"{dialect.header_line} has {width}. {fix}"
    )


def _breaks(content: bytes, start: int, end: int) -> int:
    feeds, returns = content.count(b"\n", start, end), content.count(b"\r", start, end)
    return feeds + returns - (returns and content.count(b"\r\n", start, end))


def _is_filler(columns: list[Text], headers: list[str]) -> Mask:
    """Tell which rows are blank, or the header again, as where two exports were joined."""
    found = np.zeros(len(columns[0]), bool)
    for words in ([""] * len(headers), headers):
        rows = np.arange(len(found))
        for column, word in zip(columns, words, strict=False):
            text = pc.utf8_trim(column.take(rows), _PADDING)
            if not len(rows := rows[cells.mask(pc.equal(text, word.strip(_PADDING)))]):
                break
        found[rows] = True
    return found
