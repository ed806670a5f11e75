"""How a running predictor learns that ids were removed from its store."""

import secrets
from pathlib import Path

from flwr_vfl.store import storage
from flwr_vfl.store.layout import SideStore


def mark_erasure(store: Path) -> None:
    """Tell every predictor on `store` to drop what it has in memory."""
    storage.write_bytes(SideStore(store).erasure_mark, secrets.token_bytes(8))


class ErasureWatch:
    """Notices each call of `mark_erasure`, from any process."""

    def __init__(self, store: Path) -> None:
        self._path = SideStore(store).erasure_mark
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
