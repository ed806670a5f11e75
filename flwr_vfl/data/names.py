"""Finding a column by name, however the file spells its header."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from flwr_vfl.data.writing import unescape
from flwr_vfl.errors import InputError
from flwr_vfl.settings import suggest

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u2060"))
_ID_WORDS = {"id", "idx", "uid", "uuid", "guid", "key", "index", "rowid", "unnamed"}


def tidy(header: str) -> str:
    """Return a header without padding or invisible marks. An unnamed column's is empty."""
    name = " ".join(unicodedata.normalize("NFC", header).translate(_INVISIBLE).split())
    return "" if re.fullmatch(r"Unnamed: \d+", name) else unescape(name)


def fold(name: str) -> str:
    """Return what the spellings ``Customer ID`` and ``customer_id`` have in common."""
    return re.sub(r"[ _-]", "_", tidy(name).casefold())


def looks_like_id(name: str) -> bool:
    """Tell whether a column's name, such as ``customerId``, says that it identifies rows."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return bool(words) and words[-1].lower() in _ID_WORDS


class Names:
    """The column names of the source called `source`."""

    def __init__(self, names: Iterable[str], source: str) -> None:
        self._source = source
        self._names = dict.fromkeys(names)
        self._folded: dict[str, list[str]] = {}
        for name in self._names:
            self._folded.setdefault(fold(name), []).append(name)

    def find(self, wanted: str) -> str | None:
        """Return the source's spelling of `wanted`, or None. An exact match comes first."""
        if wanted in self._names:
            return wanted
        found = self._folded.get(fold(wanted), [])
        if len(found) > 1:
            raise InputError(
                f"{self._source}: '{wanted}' could mean any of the columns {listing(found)}. "
                "Spell it exactly as one of them."
            )
        return found[0] if found else None

    def require(self, wanted: str, role: str) -> str:
        """Return the source's spelling of `wanted`, or say that the `role` is missing."""
        found = self.find(wanted)
        if found is None:
            raise InputError(f"{self._source}: there is no {role} '{wanted}'. {self.hint(wanted)}")
        return found

    def hint(self, wanted: str) -> str:
        """Return a sentence that offers the nearest name, or else lists the first few."""
        names = [name for name in self._names if name]
        if not names:
            return "Add it to the file."
        nearest = suggest(wanted, names)
        return nearest if nearest.endswith("?") else f"The columns are {listing(names)}."


def listing(words: Sequence[str], most: int = 8) -> str:
    """Quote the first few `words` for a message."""
    shown = ", ".join(quote(word) for word in words[:most])
    return shown if len(words) <= most else f"{shown} and {len(words) - most:,} more"


def quote(cell: str) -> str:
    """Quote a cell for a message: short, on one line and without control characters."""
    return repr(cell if len(cell) <= 60 else cell[:57] + "...")
