"""Find the stores that a path stands for, and the models in them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from flwr_vfl import storage
from flwr_vfl.clients.sequencing import MODELS_LOCK
from flwr_vfl.errors import InputError
from flwr_vfl.protocol.model_names import NAME_FILE
from flwr_vfl.protocol.table_files import TABLES
from flwr_vfl.settings import beside, read_toml
from flwr_vfl.strategies.model import CHECKPOINT, is_finished

SECRET, WEIGHTS = "secret.safetensors", "model.safetensors"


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
    """

    folder: Path
    at_party: bool
    id: str = ""
    name: str = ""
    state: str = "unfinished"
    parties: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)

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
                model.id = storage.load(folder / WEIGHTS, "model")[0]["model"]
        return model

    @property
    def store(self) -> Path:
        """The store that it lies in."""
        return self.folder.parent.parent

    @property
    def title(self) -> str:
        """What messages call it."""
        return f"'{self.name}'" if self.name else self.id

    @property
    def places(self) -> list[Path]:
        """Every folder that belongs to it, its own last."""
        tables = [self.store / TABLES / self.id] if self.id.isalnum() else []
        predictions = [] if self.at_party else [self.store / "predictions" / self.folder.name]
        return [path for path in (*tables, *predictions, self.folder) if path.exists()]

    @property
    def size(self) -> int:
        """The bytes in all its `places`."""
        return sum(size_of(place) for place in self.places)

    @property
    def date(self) -> datetime:
        """When its weights were written, or else when its training last wrote anything."""
        times = []
        for file in self.folder.glob(WEIGHTS if self.state == "finished" else "*"):
            with suppress(OSError):
                times.append(file.stat().st_mtime)
        return datetime.fromtimestamp(max(times, default=0), UTC)

    def _read_party(self) -> None:
        self.id = self.folder.name
        with suppress(InputError):
            self.name = storage.load_json(self.folder / NAME_FILE, "model name")["name"]
        if (self.folder / WEIGHTS).exists():
            record = storage.load(self.folder / WEIGHTS, "party model")[0]
            self.parties, self.settings = [record["party"]], record["settings"]
            self.state = "unfinished" if record["final"] is None else "finished"

    def _read_label_holder(self) -> None:
        self.name = self.folder.name
        if is_finished(self.folder):
            manifest = storage.load_json(self.folder / "manifest.json", "manifest")
            self.id, self.settings = manifest["model"], manifest["settings"]
            self.parties, self.state = list(manifest["weights"]), "finished"
        elif (self.folder / CHECKPOINT).exists():
            fields = storage.load(self.folder / CHECKPOINT, "checkpoint")[0]
            self.id, self.settings = fields["model"], fields["job"]
            self.parties = self.settings["parties"]
        elif (self.folder / WEIGHTS).exists():
            self.state = "damaged"

    def locked(self) -> AbstractContextManager[None]:
        """Keep any training from a label holder's model, or refuse if one is running."""
        lock = self.folder.with_name(f".{self.folder.name}.lock")
        return storage.locked(lock, _busy(self.folder))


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
            outer = real.parent if real.name == "server" else real.parent.parent
            is_inside = real in (outer / "server", outer / "parties" / real.name)
            has_job = any((outer / name).exists() for name in ("job.json", ".training.lock"))
            return cls(root, [root], outer if is_inside and has_job else None)
        if sides := [*filter(_is_store, (root / "server", *sorted(root.glob("parties/*"))))]:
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
            for folder in sorted(side.glob("models/*"))
            if folder.is_dir()
        ]
        names = {model.id: model.name for model in models if not model.at_party}
        for model in models:
            model.name = model.name or names.get(model.id, "")
        return models

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Refuse while a simulation trains, and make a party's next training request wait."""
        with ExitStack() as locks:
            if self.simulation:
                lock = self.simulation / ".training.lock"
                locks.enter_context(storage.locked(lock, _busy(self.simulation)))
            for side in self.sides:
                locks.enter_context(storage.locked(side / MODELS_LOCK))
            yield


def size_of(path: Path) -> int:
    """Return the bytes in a file or a folder, of which a running job may be deleting some."""
    total = 0
    for file in (path, *path.rglob("*")):
        with suppress(OSError):
            total += file.stat().st_size if file.is_file() else 0
    return total


def _is_store(folder: Path) -> bool:
    marks = (SECRET, "party.log", "models/*/manifest.json", "models/*/turn.safetensors")
    return folder.is_dir() and any(any(folder.glob(mark)) for mark in marks)


def _is_at_party(folder: Path) -> bool:
    if (folder / "manifest.json").exists() or (folder / CHECKPOINT).exists():
        return False
    return (folder / "turn.safetensors").exists() or (folder.parent.parent / "party.log").exists()


def _busy(folder: Path) -> str:
    return f"A training is writing {folder}, so nothing was changed. Wait for it, or stop it."
