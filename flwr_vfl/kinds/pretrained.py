"""Running a pretrained encoder: the right weights, in batches, and on new content only."""

import contextlib
import functools
import hashlib
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.data.table import Table
from flwr_vfl.errors import InputError
from flwr_vfl.store.layout import encoder_cache
from flwr_vfl.store.sources import stamp

if TYPE_CHECKING:
    from torch import nn

_BATCH = 32
# A killed run loses at most one file's rows.
_ROWS_PER_FILE = 2048
# A live request is encoded sooner than the cache is searched, and leaves nothing behind.
_FEW_ROWS = 8


@dataclass
class Network:
    """A loaded encoder. `run` maps a list of items to ``[items, width]``.

    `config` is whatever else than the module's weights decides the output.
    """

    module: "nn.Module"
    run: Callable[[list[Any]], Any]
    width: int
    config: str

    @functools.cached_property
    def digest(self) -> str:
        """A SHA-256 of the weights and the config."""
        digest = hashlib.sha256(self.config.encode())
        for tensor in self.module.state_dict().values():
            digest.update(tensor.float().cpu().numpy().tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class Pretrained:
    """The encoder that training used: its `name` on the hub or its folder, and its digest."""

    name: str
    weights: str
    kind: str = ""  # Stored, since nothing else tells the subclasses apart.

    @staticmethod
    def load(name: str) -> Network:
        """Return the model of this name, on the CPU."""
        raise NotImplementedError

    @classmethod
    def open(cls, name: str) -> Self:
        """Return the encoder with the weights that `name` has now."""
        folder = Path(name).expanduser()
        name = str(folder.resolve()) if folder.is_dir() else name
        return cls(name, cls._network(name).digest)

    @property
    def features(self) -> str:
        """What its features are, for a listing."""
        return f"outputs of {self.name}"

    def outputs(
        self, name: str | None, table: Table, items: Sequence[Any], keys: Sequence[bytes | None]
    ) -> NDArray[np.float32]:
        """Return ``[items, width]``, with NaN where the key, a SHA-256 of the content, is None.

        `name` is where the owner of `table` now has the encoder, if it says so.
        """
        import torch
        from rich.console import Console
        from rich.progress import track

        from flwr_vfl.devices import choose_device

        name = self.open(name or self.name).name
        if (network := self._network(name)).digest != self.weights:
            raise InputError(
                f"'{name}' has other weights than the encoder that this model was trained with, "
                f"'{self.name}' as it was then. Name a folder with that one in "
                f"'{self.kind}_encoder', or train again.",
                key=f"{self.kind}_encoder",
            )
        wanted = {key: item for key, item in zip(keys, items, strict=True) if key is not None}
        cache = encoder_cache() / self.weights if len(table) > _FEW_ROWS else None
        found = _read_cache(cache, wanted) if cache else {}
        new, unsaved = [key for key in wanted if key not in found], []
        network.module.to(choose_device(getattr(table.options, "device", "auto"))).eval()
        console, starts = Console(stderr=True), range(0, len(new), _BATCH)
        is_quiet = len(starts) < 2 or not console.is_terminal
        for start in track(starts, "Encoding", console=console, transient=True, disable=is_quiet):
            batch = new[start : start + _BATCH]
            with torch.no_grad():
                found.update(zip(batch, network.run([wanted[key] for key in batch]), strict=True))
            unsaved += batch
            if cache and (len(unsaved) >= _ROWS_PER_FILE or start == starts[-1]):
                _write_cache(cache, {key: found[key] for key in unsaved})
                unsaved = []
        blank = np.full(network.width, np.nan, np.float32)
        vectors = [blank if key is None else found[key] for key in keys]
        return np.array(vectors, np.float32).reshape(len(keys), network.width)

    @classmethod
    def _network(cls, name: str) -> Network:
        key = f"{cls.kind}_encoder"
        try:
            return _loaded(cls.load, name, str(stamp(Path(name))))
        except ImportError as error:
            fix = "Install flwr_vfl with its extra, as in: pip install '.[pretrained]'"
            raise InputError(f"'{key}' needs the package {error.name}. {fix}", key=key) from None
        except MemoryError:
            raise
        except Exception as error:  # The hub's client and the libraries share no other base.
            raise InputError(
                f"The {key} '{name}' cannot be loaded ({' '.join(str(error).split())[:200]}). "
                f"Name a {'timm' if cls.kind == 'image' else 'sentence-transformers'} model on "
                "the Hugging Face hub, or a folder with one.",
                key=key,
            ) from None


@functools.lru_cache(maxsize=4)
def _loaded(load: Callable[[str], Network], name: str, folder_stamp: str) -> Network:
    return load(name)


def _read_cache(folder: Path, wanted: dict[bytes, Any]) -> dict[bytes, NDArray[np.float32]]:
    from flwr_vfl.store import storage

    found = {}
    for file in sorted(folder.glob("*.safetensors")):
        # What a damaged file held is encoded again.
        with contextlib.suppress(InputError):
            tensors = storage.load(file, "encodings")[1]
            pairs = zip(map(bytes, tensors["keys"].numpy()), tensors["rows"].numpy(), strict=True)
            found.update({key: row.copy() for key, row in pairs if key in wanted})
    return found


def _write_cache(folder: Path, rows: dict[bytes, NDArray[np.float32]]) -> None:
    import torch

    from flwr_vfl.store import storage

    keys = torch.frombuffer(bytearray(b"".join(rows)), dtype=torch.uint8).view(len(rows), -1)
    tensors = {"keys": keys, "rows": torch.from_numpy(np.stack([*rows.values()]))}
    storage.save(folder / f"{secrets.token_hex(8)}.safetensors", "encodings", {}, tensors)
