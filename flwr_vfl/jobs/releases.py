"""Sum up a party's log: what it was asked, what it released, and what it refused."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr_vfl.clients.config import load_party
from flwr_vfl.clients.store import Store
from flwr_vfl.errors import InputError


@dataclass(frozen=True)
class Released:
    """The embeddings of one phase of one model that left on one day."""

    first: str
    last: str
    model: str
    phase: str
    times: int
    rows: int
    width: int
    noise: float


def store_at(path: Path) -> Store:
    """Return the store at `path`, or the one that the ``party.toml`` at `path` names."""
    store = load_party(path).store if path.is_file() else Store(path)
    if not store.log_size:
        raise InputError(
            f"{store.folder} has no log. Give the party.toml or the store of a party that has "
            "taken part in a run."
        )
    return store


def releases(store: Store) -> list[Released]:
    """Return the releases in the order in which they began."""
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = defaultdict(list)
    for entry in store.read_log("release"):
        day = entry["time"].partition("T")[0]
        groups[day, entry["model"], entry["phase"], entry["width"], entry["noise"]].append(entry)
    return [
        Released(
            first=entries[0]["time"],
            last=entries[-1]["time"],
            model=model,
            phase=phase,
            times=len(entries),
            rows=sum(entry["rows"] for entry in entries),
            width=width,
            noise=noise,
        )
        for (_, model, phase, width, noise), entries in groups.items()
    ]
