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
    bits: float | None


@dataclass(frozen=True)
class Asked:
    """The queries of ids for one purpose and data set on one day."""

    first: str
    last: str
    purpose: str
    dataset: str
    times: int
    ids: int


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
    groups = _by_day(store, "release", "model", "phase", "width", "noise", "bits")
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
            bits=bits,
        )
        for (_, model, phase, width, noise, bits), entries in groups.items()
    ]


def bits_revealed(store: Store) -> tuple[int, float] | None:
    """Return how many versions have left, and the most that they reveal of a row that they score.

    There is no such bound, and it returns None, once any row has left as real numbers.
    """
    if any("bits" not in entry for entry in store.read_log("release") if entry["rows"]):
        return None
    bits = store.released_bits()
    return len(bits), sum(bits.values())


def queries(store: Store) -> list[Asked]:
    """Return the matchings and lookups in the order in which they began."""
    return [
        Asked(
            first=entries[0]["time"],
            last=entries[-1]["time"],
            purpose=purpose,
            dataset=dataset,
            times=len(entries),
            ids=sum(entry["ids_asked"] for entry in entries),
        )
        for (_, purpose, dataset), entries in _by_day(store, "match", "purpose", "dataset").items()
    ]


def refusals(store: Store) -> list[tuple[dict[str, Any], int]]:
    """Return the last refusal of each day, request and cause, and how many there were."""
    groups = _by_day(store, "refusal", "request", "code", "detail")
    return [(entries[-1], len(entries)) for entries in groups.values()]


def _by_day(store: Store, event: str, *keys: str) -> dict[tuple[Any, ...], list[dict[str, Any]]]:
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = defaultdict(list)
    for entry in store.read_log(event):
        groups[entry["time"].partition("T")[0], *(entry.get(key) for key in keys)].append(entry)
    return groups
