"""Find the stores that a path stands for, and the models in them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from flwr_vfl.errors import InputError
from flwr_vfl.settings import beside, read_toml
from flwr_vfl.store import storage
from flwr_vfl.store.layout import (
    HolderModelFiles,
    HolderStore,
    JobFolder,
    PartyModelFiles,
    PartyStore,
    SideStore,
)


@dataclass
class StoredModel:
    """One side's half of a model, or what its training left.

    Attributes
    ----------
    id, name : str
        Either is empty if the store does not say. A party has the name from the label holder.
    state : str
        ``finished``, ``unfinished`` or ``damaged``.
    parties : list of str
        At a party, only itself.
    halves : dict
        At the label holder, by party, the id under which that party has its half.
    """

    folder: Path
    at_party: bool
    id: str = ""
    name: str = ""
    state: str = "unfinished"
    parties: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    halves: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path, at_party: bool) -> Self:
        """Describe a model's folder, whatever state it is in."""
        model = cls(folder, at_party)
        try:
            model._read_party() if at_party else model._read_label_holder()
        except (InputError, KeyError):
            model.state = "damaged"
        if model.state == "damaged" and not at_party:
            with suppress(InputError):
                model.id = storage.load(model.files.weights, "model")[0]["model"]
        return model

    @property
    def store(self) -> Path:
        """The store that it lies in."""
        return self.folder.parent.parent

    @property
    def files(self) -> HolderModelFiles:
        """Its files, of which a party has only those that both sides have."""
        return HolderModelFiles(self.folder)

    @property
    def title(self) -> str:
        """What messages call it."""
        return f"'{self.name}'" if self.name else self.id

    @property
    def places(self) -> list[Path]:
        """Every folder that belongs to it, its own last."""
        ids = sorted(filter(str.isalnum, {self.id, *self.halves.values()}))
        tables = [SideStore(self.store).tables / id_ for id_ in ids]
        predictions = (
            [] if self.at_party else [HolderStore(self.store).predictions / self.folder.name]
        )
        return [path for path in (*tables, *predictions, self.folder) if path.exists()]

    @property
    def size(self) -> int:
        """The bytes in all its `places`."""
        return sum(size_of(place) for place in self.places)

    @property
    def date(self) -> datetime:
        """When its weights were written, or else when its training last wrote anything."""
        times = []
        for file in [self.files.weights] if self.state == "finished" else self.folder.glob("*"):
            with suppress(OSError):
                times.append(file.stat().st_mtime)
        return datetime.fromtimestamp(max(times, default=0), UTC)

    def _read_party(self) -> None:
        self.id = self.folder.name
        if self.files.weights.exists():
            record = storage.load(self.files.weights, "party model")[0]
            self.name = record.get("name", "")
            self.parties, self.settings = [record["party"]], record["settings"]
            self.state = "unfinished" if record["final"] is None else "finished"

    def _read_label_holder(self) -> None:
        self.name = self.folder.name
        if self.files.is_finished:
            manifest = storage.load_json(self.files.manifest, "manifest")
            self.id, self.settings = manifest["model"], manifest["settings"]
            self.parties, self.state = list(manifest["weights"]), "finished"
            self.halves = dict.fromkeys(self.parties, self.id)
            self.halves |= {party: half[0] for party, half in manifest.get("kept", {}).items()}
        elif self.files.checkpoint.exists():
            fields = storage.load(self.files.checkpoint, "checkpoint")[0]
            self.id, self.settings = fields["model"], fields["job"]
            self.parties = self.settings["parties"]
        elif self.files.weights.exists():
            self.state = "damaged"

    def locked(self) -> AbstractContextManager[None]:
        """Keep any training from a label holder's model, or refuse if one is running."""
        return storage.locked(self.files.lock, _busy(self.folder))


@dataclass(frozen=True)
class Stores:
    """The one or several stores that a command is about.

    Attributes
    ----------
    root : Path
        The folder that the user named.
    simulation : Path, optional
        The simulation's folder, if `root` is one or lies in one.
    """

    root: Path
    sides: list[Path]
    simulation: Path | None

    @classmethod
    def at(cls, path: Path) -> Self:
        """Open a store, a simulation's folder, or the store that a side's TOML file names."""
        root = path.expanduser()
        if root.suffix == ".toml" and isinstance(named := read_toml(root).get("store"), str):
            root = beside(root, named)
        if _is_store(root):
            real = root.resolve()
            outer = (JobFolder(parent) for parent in list(real.parents)[:2])
            jobs = [job for job in outer if real in (job.server, job.party(real.name).folder)]
            used = [job.folder for job in jobs if job.job.exists() or job.lock.exists()]
            return cls(root, [root], used[0] if used else None)
        job = JobFolder(root)
        if sides := [*filter(_is_store, (job.server, *sorted(job.parties.glob("*"))))]:
            return cls(root, sides, root)
        raise InputError(
            f"{root} {'is no store' if root.exists() else 'does not exist'}. Give the folder that "
            "train wrote, a side's store, or its party.toml or label-holder.toml."
        )

    def models(self) -> list[StoredModel]:
        """Return every side's models, the label holder's first."""
        models = [
            StoredModel.read(folder, _is_at_party(folder))
            for side in self.sides
            for folder in SideStore(side).model_folders()
        ]
        names = {id_: model.name for model in models for id_ in model.halves.values()}
        names |= {model.id: model.name for model in models if not model.at_party}
        for model in models:
            model.name = model.name or names.get(model.id, "")
        return models

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Refuse while a simulation trains, and make a party's next training request wait."""
        with ExitStack() as locks:
            if self.simulation:
                lock = JobFolder(self.simulation).lock
                locks.enter_context(storage.locked(lock, _busy(self.simulation)))
            for side in self.sides:
                locks.enter_context(storage.locked(SideStore(side).models_lock))
            yield


def size_of(path: Path) -> int:
    """Return the bytes in a file or a folder, of which a running job may be deleting some."""
    total = 0
    for file in (path, *path.rglob("*")):
        with suppress(OSError):
            total += file.stat().st_size if file.is_file() else 0
    return total


def _is_store(folder: Path) -> bool:
    party = PartyStore(folder)
    marks = [party.secret, party.log]
    for model in party.model_folders():
        marks += [HolderModelFiles(model).manifest, PartyModelFiles(model).turn]
    return folder.is_dir() and any(mark.exists() for mark in marks)


def _is_at_party(folder: Path) -> bool:
    if (files := HolderModelFiles(folder)).manifest.exists() or files.checkpoint.exists():
        return False
    return PartyModelFiles(folder).turn.exists() or PartyStore(folder.parent.parent).log.exists()


def _busy(folder: Path) -> str:
    return f"A training is writing {folder}, so nothing was changed. Wait for it, or stop it."
