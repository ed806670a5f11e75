"""Remove ids from a store's text files: whole rows from a CSV, and quotations from the rest."""

import csv
import io
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from flwr_vfl.data.names import quote
from flwr_vfl.data.writing import unescape
from flwr_vfl.errors import InputError
from flwr_vfl.store import storage
from flwr_vfl.upkeep.id_files import Ids

# Between two quotation marks, as they are spelt in JSON's strings and in HTML.
_QUOTED = [
    re.compile(rb"(?<=%s)(?:(?!%s).){1,400}(?=%s)" % (mark, mark, mark))
    for mark in (b"'", rb'\\"', b"&#39;")
]
_ABOUT_IDS = re.compile(rb"\bids?\b|as a total")


def has_predictions(path: Path) -> bool:
    """Tell whether `path` is a file of predictions, by its header."""
    with suppress(OSError), path.open("rb") as file:
        return file.readline(64).replace(b'"', b"").startswith(b"id,prediction,")
    return False


def drop_lines(path: Path, is_forgotten: Callable[[str], bool]) -> int:
    """Remove the rows of a CSV whose first cell `is_forgotten`, and return how many.

    The other rows stay byte for byte.
    """
    lines = io.StringIO(path.read_bytes().decode(errors="surrogateescape"), newline="").readlines()
    reader, kept, start, dropped = csv.reader(lines), list[str](), 0, 0
    try:
        for row in reader:
            if start and row and is_forgotten(unescape(row[0])):
                dropped += 1
            else:
                kept += lines[start : reader.line_num]
            start = reader.line_num
    except csv.Error as error:
        raise InputError(f"{path} is damaged ({error}). Delete it.") from None
    if dropped:
        with storage.same_status(path):
            storage.write_bytes(path.resolve(), "".join(kept).encode(errors="surrogateescape"))
    return dropped


def blank_quotations(path: Path, ids: Ids, *, every_line: bool) -> int:
    """Overwrite each quoted id with asterisks, in any spelling, and return how many there were.

    The file is changed in place and keeps its length, so a process may be appending to it. Unless
    `every_line`, only sentences about ids are changed: others quote classes and columns.
    """
    shortened = {quote(text)[1:-1] for text in ids.given}
    spans, offset = [], 0
    with path.open("rb") as file:
        for line in file:
            for pattern in _QUOTED if every_line or _ABOUT_IDS.search(line) else ():
                for match in pattern.finditer(line):
                    with suppress(ValueError):
                        text = json.loads(b'"%s"' % match[0])
                        if ids.meet(text, normalize=True) or text in shortened:
                            spans.append((offset + match.start(), len(match[0])))
            offset += len(line)
    if spans:
        with path.open("r+b", buffering=0) as file:
            for start, length in spans:
                file.seek(start)
                file.write(b"*" * length)
            os.fsync(file.fileno())
    return len(spans)
