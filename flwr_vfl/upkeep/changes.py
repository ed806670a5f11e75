"""Delete from a store so that a kill leaves no half of a thing, and keep account of it."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from flwr_vfl.errors import InputError

TRASH = ".deleted-"


@dataclass
class Changes:
    """What a command did under `root`, as sentences for its user.

    Attributes
    ----------
    removed, kept : list of str
        What is gone, and what remains although the user may expect otherwise.
    failures : list of str
        Why some part could not be done.
    """

    root: Path
    removed: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def note(self, path: Path, what: str) -> None:
        """Record that `what` was removed from or with `path`."""
        self.removed.append(f"{self.name_of(path)}: {what}")

    def keep(self, path: Path, why: str) -> None:
        """Record that `path` remains."""
        self.kept.append(f"{self.name_of(path)}: {why}")

    def name_of(self, path: Path) -> Path:
        """Return `path` as messages give it."""
        return path.relative_to(self.root) if self.root in path.parents else path

    def delete(self, path: Path, store: Path, what: str) -> None:
        """Delete a file or a folder of `store`, if it is there. A folder is first moved aside."""
        if not path.exists():
            return
        if path.is_symlink():
            self.keep(path.resolve(), "only the store's link to it was deleted.")
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path.rename(store / f"{TRASH}{secrets.token_hex(4)}"))
        else:
            path.unlink(missing_ok=True)
        self.note(path, what)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Record a failure and go on, so that one damaged file does not keep the others' rows."""
        try:
            yield
        except InputError as error:
            self.failures.append(str(error))
        except OSError as error:
            self.failures.append(f"Cannot change {error.filename}: {error.strerror}.")
