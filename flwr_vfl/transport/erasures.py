"""How a running predictor learns that ids were removed from its store."""

import secrets
from pathlib import Path

from flwr_vfl import storage

_MARK = ".erased"


def mark_erasure(store: Path) -> None:
    """Tell every predictor on `store` to drop what it has in memory."""
    storage.write_bytes(store / _MARK, secrets.token_bytes(8))


class ErasureWatch:
    """Notices each call of `mark_erasure`, from any process."""

    def __init__(self, store: Path) -> None:
        self._path = store / _MARK
        self._seen = self._read()

    def has_news(self) -> bool:
        """Tell whether there was an erasure since the last call."""
        seen, self._seen = self._seen, self._read()
        return seen != self._seen

    def _read(self) -> bytes:
        try:
            return self._path.read_bytes()
        except OSError:
            return b""
