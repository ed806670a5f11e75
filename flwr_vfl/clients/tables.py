"""A party's sealed table for one model and data set, kept on disk until its inputs change.

One file has the key and what the table was made from, and is all that a lookup reads. The other has
the rows, and is read when a label holder lacks the table.
Either may be deleted at any time: the next lookup seals anew, under a new key.
"""

import hashlib
import json
import secrets
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from flwr_vfl.clients.dataset import Dataset
from flwr_vfl.clients.settings import Party
from flwr_vfl.protocol.sealing import TableKey
from flwr_vfl.store import storage, table_files
from flwr_vfl.store.layout import PartyStore

# These decide whether a request is answered, and not what a row holds.
_ACCESS = {"allow", "max_ids", "max_ids_per_day", "max_request_mb", "private_matching_only"}
_THIS_PROCESS = secrets.token_hex(16)


@dataclass
class TableRecord:
    """What a party wrote down when it sealed a table.

    Attributes
    ----------
    seed : str
        Of the `TableKey`. It is random, so deleting this record closes the table for good.
    settings, stamp, content
        What the rows were made from: see `settings_digest`, `Dataset.stamp`, `Dataset.content`.
    row_format : dict
        The fields of a `RowFormat`.
    release : dict
        The log's entry for these embeddings, which each lookup repeats with its own count.
    """

    seed: str
    manifest: str
    settings: str
    stamp: list[int] | None
    content: str
    row_format: dict[str, Any]
    release: dict[str, Any]

    @property
    def key(self) -> TableKey:
        """The key to the table."""
        return TableKey(bytes.fromhex(self.seed))


class TableFiles:
    """The two files of one table."""

    def __init__(self, store: PartyStore, model: str, dataset: str) -> None:
        self._tables = store.tables
        self._rows, self._key = store.table(model, dataset)

    def current(self, manifest: str, party: Party, dataset: Dataset) -> TableRecord | None:
        """Return the table's record, unless the table is gone or out of date."""
        saved = table_files.load(self._key, "table key") if self._rows.exists() else None
        record = TableRecord(**saved[0]) if saved else None
        if record and (record.manifest, record.settings) == (manifest, settings_digest(party)):
            if (stamp := dataset.stamp()) is not None and stamp == record.stamp:
                table_files.touch(self._key, self._rows)
                return record
            if dataset.content() == record.content:
                record.stamp = stamp
                storage.save(self._key, "table key", asdict(record))
                return record
        return None

    def rows(self) -> Tensor | None:
        """Return the sealed rows, unless their file is damaged."""
        saved = table_files.load(self._rows, "sealed table")
        return saved[1]["rows"] if saved else None

    def save(self, record: TableRecord, rows: Tensor) -> None:
        """Write a table. The key goes last, so that it never stands beside other rows."""
        table_files.prune(self._tables)
        storage.save(self._rows, "sealed table", {}, {"rows": rows})
        storage.save(self._key, "table key", asdict(record))

    def delete(self) -> None:
        """Close the table for good."""
        self._key.unlink(missing_ok=True)
        self._rows.unlink(missing_ok=True)


def settings_digest(party: Party) -> str:
    """Return a digest of the party's settings that could change an embedding."""
    settings = {key: value for key, value in party.stored().items() if key not in _ACCESS}
    # An object that was passed from Python may have no name that says what it does.
    objects = [(_THIS_PROCESS, id(h.use)) for h in party.hooks if not isinstance(h.use, str)]
    return hashlib.sha256(json.dumps([settings, objects], sort_keys=True).encode()).hexdigest()
