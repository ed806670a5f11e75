"""A party's private folder: its secret, its models, and a log of what it released."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.store import storage
from flwr_vfl.store.layout import PartyStore
from flwr_vfl.store.table_files import prune

# A query that comes again after this many others counts again.
_QUERIES_REMEMBERED = 32
_MONTH = timedelta(days=30)


class Store:
    """Reads and writes the files of one party.

    Parameters
    ----------
    secret : bytes, optional
        The secret to create a new store with. Only simulations pass one.
    """

    def __init__(self, folder: Path, secret: bytes | None = None) -> None:
        self.folder = folder
        self.files = PartyStore(folder)
        self._first_secret = secret

    @cached_property
    def secret(self) -> bytes:
        """The party's secret, drawn once."""
        self._create()
        return storage.keep_secret(self.files.secret, self._first_secret or secrets.token_bytes(32))

    def save_match(self, token: str, fields: dict[str, Any], rows: Tensor) -> None:
        """Remember which row each handle stands for, and forget old matches."""
        with self._locked():
            storage.save(self.files.match(token), "match", fields, {"rows": rows})
        prune(self.files.matches)

    def load_match(self, token: str) -> tuple[dict[str, Any], Tensor]:
        """Return what `save_match` was given."""
        path = self.files.match(token)
        if not path.exists():
            raise RefusedError(Refusal.LOST_STATE, f"There is no match {token} in {self.folder}.")
        fields, tensors = storage.load(path, "match")
        return fields, tensors["rows"]

    def forget_matches(self) -> None:
        """Delete all matches, once no run can still need one."""
        shutil.rmtree(self.files.matches, ignore_errors=True)

    def count_in_run(self, run: int, query: str, asked: int, limit: int) -> int:
        """Return how many ids `run` has asked about with `query`. Past `limit` it is not kept."""
        if not (path := self.files.asked_in_run(run)).exists():
            prune(path.parent)
        return self._count(path, None, query, asked, limit)

    def count_today(self, query: str, asked: int, limit: int) -> int:
        """Return the same for all runs of this day, in UTC."""
        today = datetime.now(UTC).date().isoformat()
        return self._count(self.files.asked_today, today, query, asked, limit)

    def count_version(self, version: str, limit: int) -> None:
        """Record that `version` is released, unless it would be one more than `limit`.

        The count spans all models, since a new training would otherwise draw fresh noise.
        """
        path = self.files.released
        with self._locked():
            released = storage.load(path, "ledger")[0]["versions"] if path.exists() else []
            if version in released:
                return
            if len(released) >= limit:
                raise RefusedError(
                    Refusal.RELEASE_LIMIT,
                    f"This store has released {len(released)} versions of its embeddings, and "
                    f"max_versions is {limit}. Raise it to release more.",
                )
            storage.save(path, "ledger", {"versions": [*released, version]})

    def check_this_month(self, model: str, limit: int | None) -> None:
        """Refuse to start a `model` that could not release a version, unless it already has."""
        recent = _recent(self.files.recent_versions)
        if all(entry["model"] != model for entry in recent.values()):
            _check_room(recent, limit)

    def count_this_month(self, model: str, version: str, limit: int | None) -> None:
        """Record a newly trained `version`, unless it is one more than `limit` in 30 days."""
        with self._locked():
            if version not in (recent := _recent(self.files.recent_versions)):
                _check_room(recent, limit)
                recent[version] = {"model": model, "time": datetime.now(UTC).isoformat()}
                storage.save(self.files.recent_versions, "ledger", {"recent": recent})

    def count_sums(self, digest: str, limit: int | None) -> None:
        """Record a distinct set of sums, unless it is one more than `limit` in 30 days."""
        with self._locked():
            if limit is not None and digest not in (recent := _recent(self.files.recent_sums)):
                if len(recent) >= limit:
                    raise RefusedError(
                        Refusal.RELEASE_LIMIT,
                        f"This store has answered {len(recent)} requests for sums in 30 days, "
                        "where a training needs two. Ask the label holder why, before you raise "
                        "max_versions_per_month.",
                        key="max_versions_per_month",
                    )
                recent[digest] = {"time": datetime.now(UTC).isoformat()}
                storage.save(self.files.recent_sums, "ledger", {"recent": recent})

    def count_bits(self, version: str, bits: float) -> None:
        """Record that `version` is released, and can reveal this much about each row it scores."""
        with self._locked():
            if version not in (counted := self.released_bits()):
                storage.save(
                    self.files.released_bits, "ledger", {"bits": counted | {version: bits}}
                )

    def released_bits(self) -> dict[str, float]:
        """Return what `count_bits` recorded, over all models."""
        path = self.files.released_bits
        return dict(storage.load(path, "ledger")[0]["bits"]) if path.exists() else {}

    def log(self, event: str, **details: object) -> None:
        """Append one line of JSON to the party's own log."""
        self._create()
        entry = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "event": event, **details}
        handle = os.open(self.files.log, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        with os.fdopen(handle, "a+b", buffering=0) as file:
            file.seek(max(0, file.tell() - 1))
            # A line that a crash tore must not take this one with it.
            start = "" if file.read(1) in (b"", b"\n") else "\n"
            file.write(f"{start}{json.dumps(entry)}\n".encode())

    def note(self, notes: Iterable[str | None]) -> None:
        """Log what the party's owner should know about its data or its bottom."""
        for note in dict.fromkeys(filter(None, notes)):
            self.log("note", text=note)

    def read_log(self, event: str, offset: int = 0) -> list[dict[str, Any]]:
        """Return the entries of one kind from byte `offset` on, skipping any torn by a crash."""
        if self.log_size <= offset:
            return []
        entries = []
        with self.files.log.open("rb") as file:
            file.seek(offset)
            for line in file:
                with contextlib.suppress(ValueError):
                    entries.append(json.loads(line))
        return [entry for entry in entries if entry["event"] == event]

    @property
    def log_size(self) -> int:
        """How many bytes the log holds."""
        return self.files.log.stat().st_size if self.files.log.exists() else 0

    def _count(self, path: Path, day: str | None, query: str, asked: int, limit: int) -> int:
        with self._locked():
            saved = storage.load(path, "queries")[0] if path.exists() else {"asked": {}}
            queries = (saved["asked"] if saved.get("day") == day else {}) | {query: asked}
            if (total := int(sum(queries.values()))) <= limit:
                queries.pop("earlier", None)
                latest = dict(list(queries.items())[-_QUERIES_REMEMBERED:])
                counts = {"earlier": total - sum(latest.values())} | latest
                storage.save(path, "queries", {"asked": counts, "day": day})
        return total

    def _locked(self) -> AbstractContextManager[None]:
        """Keep another process on this store from changing a count at the same time."""
        self._create()
        return storage.locked(self.files.counts_lock)

    def _create(self) -> None:
        if not self.folder.is_dir():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def _recent(path: Path) -> dict[str, dict[str, str]]:
    since = datetime.now(UTC) - _MONTH
    entries = storage.load(path, "ledger")[0]["recent"] if path.exists() else {}
    return {v: e for v, e in entries.items() if datetime.fromisoformat(e["time"]) > since}


def _check_room(recent: dict[str, dict[str, str]], limit: int | None) -> None:
    if limit is not None and len(recent) >= limit:
        times = sorted(datetime.fromisoformat(entry["time"]) for entry in recent.values())
        raise RefusedError(
            Refusal.RELEASE_LIMIT,
            f"This store has released {len(recent)} new version(s) in 30 days, and "
            f"max_versions_per_month is {limit}. Raise it, or train again after "
            f"{times[-limit] + _MONTH:%Y-%m-%d %H:%M} UTC.",
            key="max_versions_per_month",
        )
