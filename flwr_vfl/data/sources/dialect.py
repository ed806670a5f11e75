"""Working out a text file's separator and header from its beginning."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from flwr_vfl.data.names import fold
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.header import SEARCHED_ROWS, filled_width, find_header
from flwr_vfl.errors import InputError

_SEPARATORS = ",;\t|"


@dataclass(frozen=True)
class Dialect:
    """How a text file is laid out. Lines are counted from 1.

    `headers` end at the last cell that has a name, and `width` is how many cells most rows have,
    with empty ones after a trailing separator. `titles` counts the filled rows above the header.
    A file is `padded` if its cells in general have spaces around them.
    """

    separator: str
    headers: list[str]
    header_line: int
    last_header_line: int
    titles: int
    width: int
    padded: bool


def detect_dialect(sample: str, options: ReadOptions, name: str) -> Dialect:
    """Choose the separator under which `sample` has a header that names the id."""
    # The limit is global, so it is only ever raised. Cells are measured again later.
    csv.field_size_limit(max(csv.field_size_limit(), options.max_cell_length + 1))
    declared = re.match(r'"?sep=(.)"?[\r\n]', sample, re.IGNORECASE)
    given = options.separator or (declared[1] if declared and declared[1].isascii() else None)
    tried = [_try(sample, separator, options) for separator in given or _SEPARATORS]
    found = [attempt for attempt in tried if attempt is not None]
    if not found:
        raise InputError(f"{name}: it is empty. Export it again, with a header and rows.")
    score, dialect = max(found, key=lambda attempt: attempt[0])
    if not given and not score[0]:
        # Spaces also occur in titles and cells, so they count only when nothing else works.
        spaced = _try(sample, " ", options)
        if spaced is not None and spaced[0][0] and len(dialect.headers) == 1:
            return spaced[1]
    return dialect


def _try(
    sample: str, separator: str, options: ReadOptions
) -> tuple[tuple[bool, bool, float, int], Dialect] | None:
    """Read `sample` with `separator`, and score how much like a table the result is."""
    rows, ends = _rows(sample, separator, skip_spaces=True)
    found = find_header(rows, options)
    if found is None:
        return None
    position, names_id = found
    headers = rows[position][: filled_width(rows[position])]
    body = [row for row in rows[position + 1 :] if filled_width(row)]
    width, agreeing = Counter(map(len, [rows[position], *body])).most_common(1)[0]
    if not names_id and headers[0] and body and all(filled_width(r) > len(headers) for r in body):
        headers = ["", *headers]  # R writes no header cell above its row names.
    elif len(rows[position]) == width and any(filled_width(row) > len(headers) for row in body):
        headers = rows[position]
    dialect = Dialect(
        separator=separator,
        headers=headers,
        header_line=ends[position - 1] + 1 if position else 1,
        last_header_line=ends[position],
        titles=sum(bool(filled_width(row)) for row in rows[:position]),
        width=max(width, len(headers)),
        padded=separator == " " or _is_padded(sample, separator, position, options),
    )
    fits = agreeing / (len(body) + 1) if width >= len(headers) else 0.0
    return (names_id, len(headers) > 1, fits, len(headers)), dialect


def _rows(sample: str, separator: str, skip_spaces: bool) -> tuple[list[list[str]], list[int]]:
    """Return the first rows, and the line on which each ends."""
    lines = io.StringIO(sample, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skip_spaces)
    rows, ends = [], []
    try:
        for row in islice(reader, SEARCHED_ROWS):
            rows.append(row)
            ends.append(reader.line_num)
    except csv.Error:
        pass  # An overlong cell. Reading the body reports it, with its line.
    return rows, ends


def _is_padded(sample: str, separator: str, header: int, options: ReadOptions) -> bool:
    rows = _rows(sample, separator, skip_spaces=False)[0][header:]
    if not rows:
        return False
    key = {fold(name) for name in options.id_columns}
    others = [position for position, cell in enumerate(rows[0]) if fold(cell) not in key]
    cells = rows[0] + [row[i] for row in rows[1:] for i in others if i < len(row)]
    return any(cell != cell.strip() for cell in cells)
