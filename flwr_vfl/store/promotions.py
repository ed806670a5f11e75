"""Which of the label holder's models is in use, and which were before it."""

from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from flwr_vfl.errors import InputError
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderModelFiles, HolderStore, JobFolder

ID_DIGITS = 8


class GoneError(InputError):
    """The model that was in use has been deleted."""


@dataclass(frozen=True)
class Promotion:
    """A model that was put into use.

    Attributes
    ----------
    job : str
        The simulation's folder that has it, relative to the store. Empty for the store's own.
    """

    name: str
    id: str
    job: str = ""
    time: str = ""

    @classmethod
    def now(cls, name: str, id_: str, job: str = "") -> Self:
        """Return the promotion of a model at this moment."""
        return cls(name, id_, job, datetime.now(UTC).isoformat(timespec="seconds"))

    def files(self, store: Path) -> HolderModelFiles:
        """Return where the model is, if this promotion is one of `store`."""
        own = JobFolder(store / self.job).holder if self.job else HolderStore(store)
        return own.model(self.name)

    def title(self, store: Path) -> str:
        """Return what messages call the model."""
        where = f" in {(store / self.job).resolve()}" if self.job else ""
        return f"'{self.name}' ({self.id[:ID_DIGITS]}){where}"

    def is_stored(self, store: Path) -> bool:
        """Tell whether the model is still there. Another that took its name does not count."""
        return stored_id(self.files(store)) == self.id


def stored_id(files: HolderModelFiles) -> str | None:
    """Return the id of the model in a folder, if there is a whole one."""
    if not files.manifest.exists():
        return None
    return str(storage.load_json(files.manifest, "manifest")["model"])


def load_promotions(store: Path) -> list[Promotion]:
    """Return the promotions that have not been rolled back. The last is in force."""
    if not (path := HolderStore(store).promotions).exists():
        return []
    return [Promotion(**entry) for entry in storage.load_json(path, "promotions")["models"]]


def save_promotions(store: Path, promotions: list[Promotion]) -> None:
    """Replace what `load_promotions` returns."""
    entries = [asdict(promotion) for promotion in promotions]
    storage.save_json(HolderStore(store).promotions, "promotions", {"models": entries})


def promoted(store: Path) -> Promotion | None:
    """Return the promotion in force, if any. Raise `GoneError` if its model has been deleted."""
    if not (promotions := load_promotions(store)):
        return None
    if not promotions[-1].is_stored(store):
        raise GoneError(
            f"The promoted model '{promotions[-1].name}' has been deleted. Run 'flwr-vfl models "
            "STORE' with --roll-back, or with --promote NAME."
        )
    return promotions[-1]


def model_in_use(store: Path, otherwise: str = "default") -> str:
    """Return the name of the store's own model that is promoted, or else `otherwise`."""
    promotion = promoted(store)
    return promotion.name if promotion and not promotion.job else otherwise


class ModelWatch:
    """Notices when the model with the id `model` leaves its folder."""

    def __init__(self, files: HolderModelFiles, model: str) -> None:
        self._files, self._model, self._seen = files, model, (0, 0)

    def check(self) -> None:
        """Raise `GoneError` if the model has been deleted, or replaced by another."""
        stamp = file_stamp(self._files.manifest)
        if stamp != self._seen and stored_id(self._files) != self._model:
            raise GoneError(
                f"The model '{self._files.folder.name}' has been deleted. Promote or load another."
            )
        self._seen = stamp


def file_stamp(path: Path) -> tuple[int, int]:
    """Return numbers that change when `path` is replaced or deleted."""
    try:
        status = path.stat()
    except OSError:
        return -1, -1
    return status.st_ino, status.st_ctime_ns
