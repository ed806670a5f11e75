"""Where each file lies. ``docs/formats.md`` says what each holds."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class _Folder:
    folder: Path


class _Entry:
    """A file or folder with a fixed name, which reads as its path."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, owner: _Folder, kind: type | None = None) -> Path:
        return owner.folder / self.name


def encoder_cache() -> Path:
    """Return the folder with pretrained encoders' outputs, which all of a user's stores share."""
    return Path(os.environ.get("FLWR_HOME", "~/.flwr")).expanduser() / "vfl" / "encodings"


def entry_names(*layouts: type) -> set[str]:
    """Return the fixed names of the files and folders in these layouts."""
    values = (
        value for layout in layouts for kind in layout.__mro__ for value in vars(kind).values()
    )
    return {value.name for value in values if isinstance(value, _Entry)}


class ModelFiles(_Folder):
    """The files that a model's folder has on either side."""

    weights = _Entry("model.safetensors")
    tags = _Entry("tags.safetensors")
    reference = _Entry("reference.safetensors")


class HolderModelFiles(ModelFiles):
    """One model in the label holder's store."""

    checkpoint = _Entry("checkpoint.safetensors")
    manifest = _Entry("manifest.json")
    metrics = _Entry("metrics.json")
    sample = _Entry("embeddings.safetensors")
    evaluation = _Entry("evaluation.safetensors")
    suspects = _Entry("suspects.csv")

    @property
    def lock(self) -> Path:
        """Held by whoever trains or changes this model."""
        return self.folder.with_name(f".{self.folder.name}.lock")

    @property
    def is_finished(self) -> bool:
        """Whether its training wrote all its files. The checkpoint is the last to go."""
        return self.manifest.exists() and not self.checkpoint.exists()


class PartyModelFiles(ModelFiles):
    """One model in a party's store."""

    turn = _Entry("turn.safetensors")
    rows = _Entry("rows.safetensors")

    def version(self, number: int) -> Path:
        """Return the file of the version after this many steps."""
        return self.folder / f"version-{number}.safetensors"

    def versions(self) -> set[Path]:
        """Return the versions' files, with the drafts that a kill during a save leaves behind."""
        return set(self.folder.glob("*version-*"))


class Reports(_Folder):
    """What an audit writes into the folder that it was given."""

    report = _Entry("report.html")
    audit = _Entry("audit.json")


class SideStore(Reports):
    """What either side's store has."""

    secret = _Entry("secret.safetensors")
    models = _Entry("models")
    tables = _Entry("tables")
    tables_lock = _Entry(".tables.lock")
    erasure_mark = _Entry(".erased")
    # Held while a party runs a model, so that nothing is removed from under it.
    models_lock = _Entry(".models.lock")
    counts_lock = _Entry(".counts.lock")

    def model_folders(self) -> list[Path]:
        """Return the folder of every model, whatever state it is in."""
        return sorted(folder for folder in self.models.glob("*") if folder.is_dir())


class HolderStore(SideStore):
    """The label holder's store."""

    predictions = _Entry("predictions")
    predictions_lock = _Entry(".predictions.lock")
    promotions = _Entry("promotions.json")
    promotions_lock = _Entry(".promotions.lock")
    ledger = _Entry("privacy.json")
    ledger_lock = _Entry(".privacy.lock")

    def model(self, name: str) -> HolderModelFiles:
        """Return the files of the model with this name."""
        return HolderModelFiles(self.models / name)

    def model_names(self) -> list[str]:
        """Return the names of the models that have a manifest."""
        return [f.name for f in self.model_folders() if HolderModelFiles(f).manifest.exists()]

    def prediction(self, model: str, dataset: str) -> Path:
        """Return the file of a deployment's latest predictions for a data set."""
        return self.predictions / model / f"{dataset}.csv"

    def table(self, model: str, dataset: str, party: str) -> tuple[Path, Path]:
        """Return the files of a party's sealed table: its rows, and the keys that are known."""
        folder = self.tables / model / dataset
        return folder / f"{party}.rows.safetensors", folder / f"{party}.keys.safetensors"


class PartyStore(SideStore):
    """A party's store. Every name in it that comes from a message has been checked."""

    log = _Entry("party.log")
    matches = _Entry("matches")
    asked_today = _Entry("asked-today.safetensors")
    released = _Entry("released.safetensors")
    recent_versions = _Entry("recent-versions.safetensors")
    recent_sums = _Entry("recent-sums.safetensors")
    released_bits = _Entry("released-bits.safetensors")

    def model(self, model: str) -> PartyModelFiles:
        """Return the files of the model with this id."""
        return PartyModelFiles(self.models / model)

    def match(self, token: str) -> Path:
        """Return the file of one matching."""
        return self.matches / f"{token}.safetensors"

    def asked_in_run(self, run: int) -> Path:
        """Return the file that counts a run's queries."""
        return self.matches / f"run-{run}.safetensors"

    def query_counts(self) -> list[Path]:
        """Return the files that count queries."""
        return [*self.matches.glob("run-*.safetensors"), *filter(Path.exists, [self.asked_today])]

    def matchings(self) -> list[Path]:
        """Return the files of all matchings."""
        return list(set(self.matches.glob("*.safetensors")) - set(self.query_counts()))

    def table(self, model: str, dataset: str) -> tuple[Path, Path]:
        """Return the files of a sealed table: its rows, and its key."""
        folder = self.tables / model
        return folder / f"{dataset}.rows.safetensors", folder / f"{dataset}.key.safetensors"


class JobFolder(Reports):
    """A simulation's folder, which has every side's store."""

    job = _Entry("job.json")
    metrics = _Entry("metrics.json")
    lock = _Entry(".training.lock")
    server = _Entry("server")
    parties = _Entry("parties")

    @property
    def holder(self) -> HolderStore:
        """The label holder's store."""
        return HolderStore(self.server)

    def party(self, name: str) -> PartyStore:
        """Return one party's store."""
        return PartyStore(self.parties / name)
