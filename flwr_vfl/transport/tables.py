"""The label holder's copy of one party's sealed table, and the keys to rows that batches opened.

Either file may be deleted at any time, and is then asked for again.
"""

import contextlib
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from flwr_vfl.errors import InputError
from flwr_vfl.protocol.sealing import (
    SECRET_BYTES,
    TAG_BYTES,
    Bytes,
    SealedTable,
    SortedRows,
    tags_of,
)
from flwr_vfl.store import storage, table_files
from flwr_vfl.store.layout import HolderStore


class TableCopy:
    """A party's table for one model and data set.

    Attributes
    ----------
    name : str or None
        The table's public key, if there is a table.
    """

    def __init__(self, store: Path, model: str, dataset: str, party: str) -> None:
        self._tables = HolderStore(store).tables
        self._rows_path, self._keys_path = HolderStore(store).table(model, dataset, party)
        self.name: str | None = None
        self._table: SealedTable | None = None
        if saved := table_files.load(self._rows_path, "sealed table"):
            self.name, self._table = saved[0]["table"], SealedTable(saved[1]["rows"].numpy())

    def replace(self, name: str, rows: Bytes) -> None:
        """Take a new table, and drop all that opened the old one."""
        self.name, self._table = name, SealedTable(rows)
        with contextlib.suppress(OSError):
            self._keys_path.unlink(missing_ok=True)
        table_files.prune(self._tables)
        self._save(self._rows_path, "sealed table", rows)

    def open(self, secrets: Bytes) -> tuple[NDArray[np.bool_], Bytes]:
        """Return which of these secrets have a row, and those rows."""
        if self._table is None:
            raise ValueError("no table came")
        table_files.touch(self._rows_path, self._keys_path)
        return self._table.open(secrets)

    def recall(self, inputs: Bytes) -> tuple[NDArray[np.bool_], Bytes]:
        """Return which of the ids with these `inputs` were opened before, and their secrets."""
        known = self._known()
        at = known.find(inputs)
        return at >= 0, known.rows[at[at >= 0], TAG_BYTES:]

    def remember(self, inputs: Bytes, secrets: Bytes) -> None:
        """Keep the secrets of more ids."""
        rows = np.concatenate([self._known().rows, np.hstack([inputs[:, :TAG_BYTES], secrets])])
        self._save(self._keys_path, "row keys", rows[np.argsort(tags_of(rows))])

    def _known(self) -> SortedRows:
        saved = table_files.load(self._keys_path, "row keys")
        if saved and saved[0]["table"] == self.name:
            return SortedRows(saved[1]["rows"].numpy())
        return SortedRows(np.zeros((0, TAG_BYTES + SECRET_BYTES), np.uint8))

    def _save(self, path: Path, kind: str, rows: Bytes) -> None:
        # A prediction needs no writable store. Without one, the next only takes longer.
        with contextlib.suppress(InputError):
            storage.save(path, kind, {"table": self.name}, {"rows": torch.from_numpy(rows)})
