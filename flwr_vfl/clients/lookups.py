"""A party's answer to ``Lookup``: rows for ids in the clear, or the keys to a sealed table."""

import json
import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from flwr_vfl.clients.dataset import Dataset
from flwr_vfl.clients.drift import log_drift
from flwr_vfl.clients.matches import Matcher
from flwr_vfl.clients.model import PartyModel
from flwr_vfl.clients.sequencing import load_record
from flwr_vfl.clients.settings import Party
from flwr_vfl.clients.store import Store
from flwr_vfl.errors import InputError
from flwr_vfl.protocol.encoding import pack_rows
from flwr_vfl.protocol.matching import plain_ids
from flwr_vfl.protocol.messages import Lookup, LookupReply, ModelRequest, RowFormat
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.schedules import SCHEDULES
from flwr_vfl.store import storage

if TYPE_CHECKING:
    from flwr_vfl.clients.tables import TableFiles, TableRecord
    from flwr_vfl.data.table import Table


class FinishedModel:
    """A party's trained model, loaded to score rows. It writes its log entries to `store`."""

    def __init__(self, request: ModelRequest, party: Party, store: Store) -> None:
        from flwr_vfl.clients.reasons import ReasonCodes
        from flwr_vfl.data.features.preprocessing import Preprocessor

        record, self._tensors = load_record(store, request)
        if record.final is None:
            raise RefusedError(Refusal.UNKNOWN_MODEL, "That model's training never finished.")
        self._model, self._store = PartyModel(record, party, store), store
        self._model.load_final(self._tensors)
        self._preprocessor = Preprocessor.from_state(record.preprocessing)
        self._noted: set[str] = set()
        has_codes = party.reason_codes and SCHEDULES[record.schedule].sends_scores
        self._codes = ReasonCodes(self._model, party.reason_codes) if has_codes else None
        self.width, self.weights = self._model.width, self._model.digest()

    def embed(self, table: "Table") -> Tensor:
        """Release the embeddings of `table`, through the party's hooks and limits."""
        if not table.has_features:
            raise InputError(f"{table.name} has no column but the id. Add the party's features.")
        inputs = torch.from_numpy(self._preprocessor.transform(table))
        self._preprocessor.check(table)
        self._store.note(note for note in table.notes if note not in self._noted)
        self._noted = set(table.notes)
        log_drift(self._store, self._model.record.model, inputs)
        # What a hook learnt in one prediction must not reach the next.
        self._model.load_final(self._tensors)
        return self._model.embed("predict", table.ids.tolist(), inputs)

    def release(self, table: "Table") -> tuple[RowFormat, Tensor]:
        """Return all that leaves for each row of `table`, as bytes ``[rows, bytes]``."""
        embeddings = self.embed(table)
        if embeddings.ndim != 2 or len(embeddings) != len(table) or not embeddings.shape[1]:
            # A hook's doing. The label holder counts these rows as unusable.
            embeddings = torch.full((len(table), self.width), torch.nan)
        precision, rows = pack_rows(embeddings, self._release_codes() if len(table) else None)
        return RowFormat(weights=self.weights, width=embeddings.shape[1], precision=precision), rows

    def _release_codes(self) -> Tensor | None:
        if self._codes is None:
            return None
        mapping = json.dumps(self._model.settings.reason_codes, sort_keys=True)
        self._store.count_bits(self._model.digest("reason codes", mapping), self._codes.bits)
        return self._codes.release()


class _SealingStore(Store):
    """Logs a release as ``sealed``, since nobody can read it yet, and keeps the entry."""

    release: dict[str, Any]

    def log(self, event: str, **details: object) -> None:
        if event == "release":
            self.release, details = details, details | {"phase": "sealed"}
        super().log(event, **details)


class Lookups:
    """Answers lookups. A sealed table is on disk, so that a new process answers as quickly."""

    def __init__(self, party: Party, store: Store, matcher: Matcher) -> None:
        self._party, self._store, self._matcher = party, store, matcher
        self._loaded: tuple[tuple[str, str], FinishedModel] | None = None

    def answer(self, request: Lookup, run: int) -> LookupReply:
        """Return the reply, after counting the ids against the party's limits."""
        dataset = self._matcher.admit(request)
        if request.blinded is not None:
            return self._answer_hidden(request, request.blinded, dataset, run)
        # The in-process runtime has no runs, and no training beside a prediction.
        with self._between_training_requests() if run else nullcontext():
            return self._answer_plain(request, dataset, run)

    def _between_training_requests(self) -> AbstractContextManager[None]:
        """Wait to run a model: two in one process would draw from the same seeded generator."""
        return storage.locked(self._store.files.models_lock)

    def _answer_plain(self, request: Lookup, dataset: Dataset, run: int) -> LookupReply:
        asked = self._matcher.count(request, run, request.token)
        try:
            ids = plain_ids(request)
        except (ValueError, RecursionError) as error:
            raise RefusedError(Refusal.MALFORMED, f"A malformed query: {error}") from error
        name = request.model, request.manifest
        if self._loaded is None or self._loaded[0] != name:
            self._loaded = name, FinishedModel(request, self._party, self._store)
        held, table = dataset.select(ids)
        self._store.log("match", purpose="predict", dataset=dataset.name, ids_asked=asked)
        row_format, rows = self._loaded[1].release(table)
        return LookupReply(**row_format.model_dump(), held=torch.from_numpy(held), rows=rows)

    def _answer_hidden(
        self, request: Lookup, blinded: Tensor, dataset: Dataset, run: int
    ) -> LookupReply:
        from flwr_vfl.clients.tables import TableFiles

        store = self._store
        files = TableFiles(store.files, request.model, dataset.name)
        record, rows = self._stored(request, dataset, files)
        if record is None:
            with self._between_training_requests(), storage.locked(store.files.tables_lock):
                # Another lookup may have sealed it meanwhile.
                record, rows = self._stored(request, dataset, files)
                if record is None:
                    record, rows = self._seal(request, dataset, files.delete)
                    files.save(record, rows)
        key, repeated = record.key, request.repeated if rows is None else 0
        asked = self._matcher.count(request, run, key.public, repeated)
        try:
            evaluated = key.evaluate(blinded.numpy())
        except ValueError as error:
            raise RefusedError(Refusal.MALFORMED, f"A malformed query: {error}") from error
        if rows is not None:
            store.log("table", model=request.model, dataset=dataset.name, rows=len(rows))
        if asked:
            store.log("match", purpose="predict", dataset=dataset.name, ids_asked=asked)
            store.log("release", **record.release | {"rows": asked})
        return LookupReply(
            **record.row_format,
            table=key.public,
            evaluated=torch.from_numpy(evaluated),
            rows=rows,
        )

    def _stored(
        self, request: Lookup, dataset: Dataset, files: "TableFiles"
    ) -> tuple["TableRecord | None", Tensor | None]:
        """Return the record of the current table if there is one, and its rows if they are new."""
        if not self._store.files.model(request.model).weights.exists():
            return None, None
        record = files.current(request.manifest, self._party, dataset)
        if record is None or record.key.public == request.table:
            return record, None
        rows = files.rows()
        # No lock is held, so the rows are this record's only if it is still the current one.
        is_whole = record == files.current(request.manifest, self._party, dataset)
        return (record, rows) if rows is not None and is_whole else (None, None)

    def _seal(
        self, request: Lookup, dataset: Dataset, delete_old: Callable[[], None]
    ) -> tuple["TableRecord", Tensor]:
        from flwr_vfl.clients.tables import TableRecord, settings_digest

        model = FinishedModel(request, self._party, store := _SealingStore(self._store.folder))
        delete_old()
        # Taken before the file is read, so that a change meanwhile is noticed by the next lookup.
        stamp, content, table = dataset.stamp(), dataset.content(), dataset.table
        dataset.forget()
        self._check_size(len(table), model.width * np.dtype(np.float32).itemsize)
        row_format, rows = model.release(table)
        self._check_size(*rows.shape)
        record = TableRecord(
            seed=secrets.token_hex(32),
            manifest=request.manifest,
            settings=settings_digest(self._party),
            stamp=stamp,
            content=content,
            row_format=row_format.model_dump(),
            release=store.release,
        )
        return record, torch.from_numpy(record.key.seal(table.ids.tolist(), rows.numpy()))

    def _check_size(self, rows: int, row_bytes: int) -> None:
        from flwr_vfl.protocol.sealing import ROW_OVERHEAD_BYTES

        megabytes, limit = rows * (row_bytes + ROW_OVERHEAD_BYTES) / 2**20, self._party.max_table_mb
        if megabytes > limit:
            raise RefusedError(
                Refusal.TABLE_TOO_LARGE,
                f"A sealed table of {rows:,} rows takes {megabytes:,.2f} MB, and max_table_mb is "
                f"{limit:g}. Raise it, or offer a file with fewer rows.",
            )
