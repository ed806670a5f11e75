"""What one party gave for some ids, and a cache of it."""

import threading
from dataclasses import dataclass
from typing import Self

import numpy as np
from cachetools import TTLCache
from numpy.typing import NDArray

Ids = NDArray[np.object_]

MAX_CACHED_IDS = 1_000_000


@dataclass
class PartyRows:
    """One row for each id that was asked about.

    Attributes
    ----------
    held : ndarray of bool
        Whether the party has the id.
    embeddings : ndarray
        ``[ids, width]``: zeros where it has not, and NaN where it sent something unusable.
    extra : ndarray of bytes
        Whatever the party released beside each embedding.
    """

    held: NDArray[np.bool_]
    embeddings: NDArray[np.floating]
    extra: NDArray[np.object_]

    @classmethod
    def none(cls, count: int, width: int, precision: str) -> Self:
        """Return the rows of a party that holds none of `count` ids."""
        extra = np.full(count, b"", dtype=object)
        return cls(np.zeros(count, bool), np.zeros((count, width), precision), extra)

    def take(self, positions: NDArray[np.intp]) -> Self:
        """Return the rows at `positions`."""
        return type(self)(self.held[positions], self.embeddings[positions], self.extra[positions])

    def put(self, where: NDArray[np.bool_], rows: "PartyRows") -> None:
        """Replace the rows that `where` marks."""
        self.held[where], self.extra[where] = rows.held, rows.extra
        self.embeddings[where] = rows.embeddings


class RowCache:
    """A party's answers by id, each for `seconds`. When it is full, the least used make room."""

    def __init__(self, seconds: float) -> None:
        self._rows: TTLCache[str, tuple[bool, bytes, bytes]] = TTLCache(MAX_CACHED_IDS, seconds)
        self._is_on, self._lock = seconds > 0, threading.Lock()

    def fill(self, ids: Ids, rows: PartyRows) -> NDArray[np.bool_]:
        """Write the cached answers into `rows`, and return which of `ids` have none."""
        lacking = np.ones(len(ids), bool)
        with self._lock:
            for at, id_ in enumerate(ids if self._is_on else ()):
                try:
                    rows.held[at], embedding, rows.extra[at] = self._rows[id_]
                except KeyError:
                    continue
                rows.embeddings[at] = np.frombuffer(embedding, rows.embeddings.dtype)
                lacking[at] = False
        return lacking

    def add(self, ids: Ids, rows: PartyRows) -> None:
        """Keep the answers for `ids`."""
        with self._lock:
            for at, id_ in enumerate(ids if self._is_on else ()):
                self._rows[id_] = bool(rows.held[at]), rows.embeddings[at].tobytes(), rows.extra[at]

    def clear(self) -> None:
        """Drop all answers."""
        with self._lock:
            self._rows.clear()
