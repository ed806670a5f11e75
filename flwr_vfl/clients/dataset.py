"""One of a party's data sets, read only when a request needs it."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from flwr_vfl.clients.model import Record
from flwr_vfl.clients.settings import Party
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.storage import file_digest

if TYPE_CHECKING:
    from flwr_vfl.data.table import Table


class Dataset:
    """The data set `name` of a party, and the means to notice that its file changed."""

    def __init__(self, party_name: str, party: Party, name: str) -> None:
        if name not in party.datasets:
            raise RefusedError(
                Refusal.UNKNOWN_DATASET,
                f"A run asked for the data set '{name}'. Listed are: {', '.join(party.datasets)}.",
            )
        self.name = name
        self._party_name, self._party = party_name, party
        self._source = party.datasets[name]
        self._path = Path(self._source) if isinstance(self._source, str | os.PathLike) else None

    @cached_property
    def table(self) -> "Table":
        """The rows. The reader is imported here, because a training step does without it."""
        from flwr_vfl.data.sources.reading import read_table

        return read_table(self._source, self._party, name=f"the data of '{self._party_name}'")

    def preprocessed(self, record: Record, rows: Tensor) -> tuple[list[str], Tensor]:
        """Return the ids and the inputs of `rows`, as the training in `record` saw them."""
        from flwr_vfl.data.features.preprocessing import Preprocessor

        self.check_unchanged(record.fingerprint)
        table = self.table.take(rows.numpy())
        self.forget()
        inputs = Preprocessor.from_state(record.preprocessing).transform(table)
        return table.ids.tolist(), torch.from_numpy(inputs)

    def forget(self) -> None:
        """Free the rows."""
        vars(self).pop("table", None)

    def fingerprint(self) -> dict[str, Any]:
        """Return what `check_unchanged` needs. Data passed in memory has no file to change."""
        if self._path is None or not self._path.is_file():
            return {}
        status = self._path.stat()
        return {"stamp": [status.st_size, status.st_mtime_ns], "sha256": file_digest(self._path)}

    def check_unchanged(self, fingerprint: dict[str, Any]) -> None:
        """Refuse the request if the file's content is no longer what was matched."""
        if self._path is None or not fingerprint:
            return
        if self._path.is_file():
            status = self._path.stat()
            if [status.st_size, status.st_mtime_ns] == fingerprint["stamp"]:
                return
        if self.fingerprint().get("sha256") != fingerprint["sha256"]:
            raise RefusedError(
                Refusal.DATA_CHANGED,
                f"{self._path} changed after its ids were matched. Restore it, or start anew.",
            )
