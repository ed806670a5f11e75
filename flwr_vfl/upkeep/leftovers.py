"""What a store keeps beside its models: drafts, matchings and sealed tables."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from flwr_vfl.store import storage
from flwr_vfl.store.layout import PartyStore, SideStore
from flwr_vfl.upkeep.changes import TRASH, Changes

# As `storage.write_bytes` names them.
_DRAFT = re.compile(r"\..+\.[0-9a-f]{8}")
# How long the request that follows a matching may take to come.
_MATCHING = timedelta(hours=1)
_LOG_TAIL_BYTES = 2**16


def clear_drafts(folder: Path, changes: Changes) -> None:
    """Delete what a killed write or deletion left in `folder`, which nobody may be writing."""
    for path in sorted(folder.glob(".*")):
        if path.name.startswith(TRASH) or (_DRAFT.fullmatch(path.name) and path.is_file()):
            changes.delete(path, folder, "left by a process that was killed")


def clear_side_drafts(side: Path, changes: Changes) -> None:
    """Do the same for a store's own folder, in which a party may be writing its counts."""
    with storage.locked(SideStore(side).counts_lock):
        clear_drafts(side, changes)


def clear_matches(side: Path, in_training: Collection[str], changes: Changes) -> None:
    """Delete the matchings but those of the models `in_training`, and any that await a request."""
    folder = PartyStore(side).matches
    if not folder.is_dir():
        return
    with storage.locked(SideStore(side).counts_lock):
        clear_drafts(folder, changes)
        files = sorted(PartyStore(side).matchings(), key=lambda file: file.stat().st_mtime)
        if files and _awaits_request(PartyStore(side).log):
            changes.keep(files.pop(), "a run has just matched its ids. Run this again after it.")
        done = [file for file in files if file.stem not in in_training]
        for file in done:
            file.unlink(missing_ok=True)
        if done:
            changes.note(folder, f"{len(done):,} matching(s)")


def clear_tables(side: Path, changes: Changes, but: Collection[str] = ()) -> None:
    """Delete the sealed tables and their keys, `but` those of the models with these ids."""
    if folders := [path for path in SideStore(side).tables.glob("*") if path.name not in but]:
        with storage.locked(SideStore(side).tables_lock):
            for folder in folders:
                changes.delete(folder, side, "sealed tables and their keys")


def _awaits_request(log: Path) -> bool:
    """Tell whether the last thing that a party answered was a recent matching."""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        for line in reversed(file.readlines()):
            with suppress(ValueError, KeyError, TypeError):
                if (entry := json.loads(line))["event"] in ("match", "release", "refusal"):
                    age = datetime.now(UTC) - datetime.fromisoformat(entry["time"])
                    return bool(entry["event"] == "match" and age < _MATCHING)
    return False
