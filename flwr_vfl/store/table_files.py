"""Files of matches and sealed tables, which can be made again and are kept only while in use."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from torch import Tensor

from flwr_vfl.errors import InputError
from flwr_vfl.store import storage

_UNUSED_SECONDS = 7 * 24 * 3600


def load(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
    """Return what `storage.save` wrote, or None if it is gone or damaged."""
    try:
        return storage.load(path, kind)
    except InputError:
        return None


def touch(*paths: Path) -> None:
    """Mark files as in use."""
    for path in paths:
        with contextlib.suppress(OSError):
            os.utime(path)


def prune(folder: Path) -> None:
    """Delete the files under `folder` that have not been used for a week."""
    for path in folder.rglob("*.safetensors"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
                path.unlink()
