"""One of a party's data sets, read only when a request needs it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flwr_vfl.clients.model import Record
from flwr_vfl.clients.settings import Party
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.store.sources import content_digest, stamp

if TYPE_CHECKING:
    from flwr_vfl.data.table import Table


@dataclass
class _Reading:
    stamp: list[int] | None
    table: "Table"

    @cached_property
    def row_of(self) -> dict[str, int]:
        return {id_: row for row, id_ in enumerate(self.table.ids)}


class Dataset:
    """The data set `name` of a party, and the means to notice that its file or folder changed."""

    def __init__(self, party_name: str, party: Party, name: str) -> None:
        if name not in party.datasets:
            raise RefusedError(
                Refusal.UNKNOWN_DATASET,
                f"A run asked for the data set '{name}'. Listed are: {', '.join(party.datasets)}.",
            )
        self.name = name
        if isinstance(until := party.until, dict):
            until = until.get(name)
        elif name != "train" and len(party.datasets) > 1:
            until = None
        self._party_name, self._party = party_name, party.model_copy(update={"until": until})
        self._source = party.datasets[name]
        self._path = Path(self._source) if isinstance(self._source, str | os.PathLike) else None
        self._path = self._path and self._path.expanduser()
        self._reading: _Reading | None = None

    @property
    def table(self) -> "Table":
        """The rows, which are read again once their file has changed."""
        return self._current().table

    def select(self, ids: Sequence[str]) -> tuple[NDArray[np.bool_], "Table"]:
        """Return which of `ids` the data set has, and their rows."""
        reading = self._current()
        rows = np.array([reading.row_of.get(id_, -1) for id_ in ids], np.intp)
        return rows >= 0, reading.table.take(rows[rows >= 0])

    def stamp(self) -> list[int] | None:
        """Return numbers that any change to the file changes too, or None if there is no file."""
        return stamp(self._path) if self._path else None

    def content(self) -> str:
        """Return a digest of the file, or of data that was passed in memory."""
        return (self._path and content_digest(self._path)) or self.table.digest()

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
        self._reading = None

    def fingerprint(self) -> dict[str, Any]:
        """Return what `check_unchanged` needs. Data passed in memory has no file to change."""
        if self._path is None or (now := self.stamp()) is None:
            return {}
        return {"stamp": now[:2], "sha256": content_digest(self._path)}

    def check_unchanged(self, fingerprint: dict[str, Any]) -> None:
        """Refuse the request if the file's content is no longer what was matched."""
        if (
            self._path is None
            or not fingerprint
            or (self.stamp() or [])[:2] == fingerprint["stamp"]
        ):
            return
        if self.fingerprint().get("sha256") != fingerprint["sha256"]:
            raise RefusedError(
                Refusal.DATA_CHANGED,
                f"{self._path} changed after its ids were matched. Restore it, or start anew.",
            )

    def _current(self) -> _Reading:
        # The reader is imported here, because a training step does without it.
        from flwr_vfl.data.sources.reading import read_table

        reading, now = self._reading, self.stamp()
        if reading is None or reading.stamp != now:
            name = f"the data of '{self._party_name}'"
            reading = self._reading = _Reading(
                now, read_table(self._source, self._party, name=name)
            )
        return reading
