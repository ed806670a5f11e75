"""Where the versions of a model in training are kept: in files, or in a checkpoint."""

from collections.abc import Collection, Mapping
from typing import Protocol

from torch import Tensor

from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.store import storage
from flwr_vfl.store.layout import PartyModelFiles


class Versions(Protocol):
    """A learner's state after each number of steps, with the epochs completed by then."""

    def save(self, version: int, epoch: int, state: dict[str, Tensor]) -> None:
        """Keep one version."""

    def load(self, version: int) -> tuple[int, dict[str, Tensor]]:
        """Return the epoch and the state of one version."""

    def keep_only(self, versions: Collection[int]) -> None:
        """Delete all other versions."""


class FileVersions:
    """A party's versions, one file each."""

    def __init__(self, files: PartyModelFiles) -> None:
        self._files, self._path = files, files.version

    def save(self, version: int, epoch: int, state: dict[str, Tensor]) -> None:
        """Keep one version."""
        storage.save(self._path(version), "party version", {"epoch": epoch}, state)

    def load(self, version: int) -> tuple[int, dict[str, Tensor]]:
        """Return the epoch and the state of one version."""
        if not self._path(version).exists():
            raise RefusedError(Refusal.LOST_STATE, f"Version {version} is not in the store.")
        fields, state = storage.load(self._path(version), "party version")
        return fields["epoch"], state

    def keep_only(self, versions: Collection[int]) -> None:
        """Delete all other versions, and the drafts that a kill during a save leaves behind."""
        for path in self._files.versions() - set(map(self._path, versions)):
            path.unlink(missing_ok=True)


class MemoryVersions:
    """The versions of the label holder's own model. It has no hooks, so epochs do not matter."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        versions = {key.partition("/")[0] for key in tensors}
        self._states = {int(version): storage.unnest(version, tensors) for version in versions}

    def save(self, version: int, epoch: int, state: dict[str, Tensor]) -> None:
        """Keep one version."""
        self._states[version] = state

    def load(self, version: int) -> tuple[int, dict[str, Tensor]]:
        """Return the state of one version."""
        # An untrained estimator has no tensors, so a checkpoint has no entry for it.
        return 0, self._states[version] if version else self._states.get(0, {})

    def keep_only(self, versions: Collection[int]) -> None:
        """Delete all other versions."""
        self._states = {v: state for v, state in self._states.items() if v in versions}

    def tensors(self) -> dict[str, Tensor]:
        """Return what the constructor takes, for a checkpoint."""
        nested = (storage.nest(str(version), state) for version, state in self._states.items())
        return {key: value for state in nested for key, value in state.items()}
