"""Noticing that a side's data has changed, whether it is a file or a folder."""

import contextlib
import hashlib
import os
from pathlib import Path


def files_in(folder: Path) -> list[Path]:
    """Return the files in `folder` and below it, sorted, without the hidden ones."""
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files, key=str)


def stamp(path: Path) -> list[int] | None:
    """Return numbers that any change changes too, or None if there is nothing at `path`.

    The first two depend only on sizes and times of modification, which a copy can keep.
    """
    if path.is_file():
        status = path.stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    if not path.is_dir():
        return None
    stamps = {str(file.relative_to(path)): stamp(file) or [] for file in files_in(path)}
    parts = [(name, own[:2]) for name, own in stamps.items()], stamps
    digests = (hashlib.sha256(ascii(part).encode()).digest()[:7] for part in parts)
    return [len(stamps), *map(int.from_bytes, digests)]


def content_digest(path: Path) -> str | None:
    """Return the SHA-256 of a file, or of a folder's names and files. None if it is unreadable."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        if path.is_dir():
            files = [(str(file.relative_to(path)), content_digest(file)) for file in files_in(path)]
            return hashlib.sha256(ascii(files).encode()).hexdigest()
    return None
