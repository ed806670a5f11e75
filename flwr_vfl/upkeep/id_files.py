"""Read the ids to forget, and recognise them in a store."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from flwr_vfl.data.ids import normalize_id
from flwr_vfl.data.names import fold
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.data.writing import unescape
from flwr_vfl.errors import InputError

_MOST_LIST_BYTES = 2**30


def read_ids(path: Path, id_columns: Sequence[str | tuple[str, ...]]) -> list[str]:
    """Return the ids in a list with one a line, or in a table that has one of `id_columns`."""
    lines = _plain_lines(path.expanduser())
    if lines is None:
        return _from_table(path, id_columns)
    headers = {fold(name) for name in id_columns if isinstance(name, str)}
    if lines and fold(lines[0]) in headers:
        del lines[0]
    if not lines:
        raise InputError(f"{path} has no ids. Write one on each line.")
    return list(dict.fromkeys(lines))


class Ids:
    """The ids to forget, and which of them have been met.

    Attributes
    ----------
    found : set of str
        Those that some file held.
    """

    def __init__(self, ids: Iterable[str]) -> None:
        self.given, self.found = list(ids), set[str]()
        self._forms = {False: {text: [text] for text in self.given}, True: {}}
        for text in self.given:
            self._forms[True].setdefault(normalize_id(text), []).append(text)

    def forms(self, normalize: bool) -> list[str]:
        """Return the ids as a model with this ``normalize_ids`` knows them."""
        return list(self._forms[normalize])

    def meet(self, text: str, normalize: bool) -> bool:
        """Tell whether the stored id `text` is one of them."""
        given = self._forms[normalize].get(normalize_id(text) if normalize else text.strip(), ())
        self.found.update(given)
        return bool(given)


def _plain_lines(path: Path) -> list[str] | None:
    """Return the cells of a UTF-8 file of one column, and None for anything else."""
    try:
        if not path.is_file() or path.stat().st_size > _MOST_LIST_BYTES:
            return None
        text = path.read_text(encoding="utf-8-sig")
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        if "\0" in text or (lines and re.search("[,;\t]", lines[0])):
            return None
        # A spreadsheet quotes some cells, and `csv_bytes` escapes some.
        cells = (next(csv.reader([line]))[0] if line[0] == '"' else line for line in lines)
        return [unescape(cell).strip() for cell in cells if cell.strip()]
    except (OSError, UnicodeError, csv.Error):
        return None


def _from_table(path: Path, id_columns: Sequence[str | tuple[str, ...]]) -> list[str]:
    errors = []
    for columns in id_columns:
        try:
            return [text.strip() for text in read_table(path, ReadOptions(id=columns)).ids]
        except InputError as error:
            errors.append(error)
    raise errors[0]
