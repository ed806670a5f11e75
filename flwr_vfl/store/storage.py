"""Atomic, versioned saves. Files are safetensors or JSON, so nothing is ever unpickled."""

import contextlib
import hashlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import filelock
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from flwr_vfl.errors import InputError
from flwr_vfl.store.migration import OldFile, migrate

T = TypeVar("T")

FORMAT_VERSION = 3
# Predictions depend on these. Reports may be edited.
_VERIFIED_DOCUMENTS = ("manifest",)
# These belong to a whole store, so a new training would meet the same damage.
_ADVICE = {
    "ledger": (
        "Restore it from a backup. Or delete it: its count then starts at zero, so lower the "
        "party's limit by what 'flwr-vfl log' shows to have been released."
    ),
    "queries": "Delete it. Its count of the ids that were asked about then starts at zero.",
    "secret": "Restore it from a backup. Without it, train again into a new, empty store.",
    "promotions": "Delete it, and name the model to use with 'flwr-vfl models STORE --promote'.",
}


def write_bytes(path: Path, content: bytes, *, private: bool = True) -> None:
    """Replace `path` in one step: a kill or a full disk leaves the previous file whole."""
    mode = 0o600 if private else 0o666
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write {path}: it is a folder or a device. Name a file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name[:48]}.{secrets.token_hex(4)}")
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        _sync_folder(path.parent)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another folder."
        ) from error


def save(
    path: Path, kind: str, fields: Mapping[str, Any], tensors: Mapping[str, Tensor] | None = None
) -> None:
    """Write JSON `fields` and `tensors` into one safetensors file that only its owner can read."""
    # Copied because safetensors refuses tensors that share memory, as tied weights do.
    copies = {k: v.detach().cpu().contiguous().clone() for k, v in (tensors or {}).items()}
    header = {"kind": kind, "format_version": FORMAT_VERSION, **fields}
    header["checksum"] = _checksum(header, copies)
    write_bytes(path, safetensors.torch.save(copies, {"flwr_vfl": json.dumps(header)}))


def load(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read back what `save` wrote, as ``(fields, tensors)``."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["flwr_vfl"])
            fields = _checked(header, path, kind)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        _verify(header, tensors)
        _migrate(path, header, fields, tensors)
        return fields, tensors
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise _unreadable(path, kind) from error


def save_json(path: Path, kind: str, fields: Mapping[str, Any], *, private: bool = False) -> None:
    """Write a JSON document for people and other programs."""
    document = {"kind": kind, "format_version": FORMAT_VERSION, **fields}
    if kind in _VERIFIED_DOCUMENTS:
        document["checksum"] = _checksum(document, {})
    text = json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False)
    write_bytes(path, f"{text}\n".encode(), private=private)


def load_json(path: Path, kind: str) -> dict[str, Any]:
    """Read back what `save_json` wrote."""
    try:
        fields = _checked(document := json.loads(path.read_bytes()), path, kind)
        if kind in _VERIFIED_DOCUMENTS:
            _verify(document, {})
        _migrate(path, document, fields, {})
        return fields
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _unreadable(path, kind) from error


@contextlib.contextmanager
def locked(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Hold the lock file `path`. The operating system frees it if the process is killed.

    Parameters
    ----------
    refusal : str, optional
        The error to raise at once if the lock is held. Without one, wait for it.
    """
    wait = -1 if refusal is None else 0
    lock = filelock.FileLock(path, timeout=wait, mode=0o600, thread_local=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(str(refusal)) from None
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose another folder."
        ) from error
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def same_status(path: Path) -> Iterator[None]:
    """Give `path` its present mode and times back, after the block has replaced it."""
    status = path.stat()
    yield
    path.chmod(status.st_mode)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def keep_secret(path: Path, candidate: bytes) -> bytes:
    """Return the secret in the file `path`, which is `candidate` only if there was no such file."""
    if not path.exists():
        with locked(path.with_name(".secret.lock")):
            if not path.exists():
                save(path, "secret", {"secret": candidate.hex()})
    return bytes.fromhex(load(path, "secret")[0]["secret"])


def pack_json(value: Any) -> Tensor:
    """Return JSON as a tensor of bytes, for lists too long for a file's header."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def unpack_json(tensor: Tensor) -> Any:
    """Read back what `pack_json` made."""
    return json.loads(tensor.cpu().numpy().tobytes())


def nest(prefix: str, tensors: Mapping[str, T]) -> dict[str, T]:
    """Put `tensors` under `prefix`, so that several parts can share one file."""
    return {f"{prefix}/{key}": value for key, value in tensors.items()}


def unnest(prefix: str, tensors: Mapping[str, T]) -> dict[str, T]:
    """Take out the part that `nest` put under `prefix`."""
    start = f"{prefix}/"
    return {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}


def _sync_folder(folder: Path) -> None:
    # The other side acts on a save, so a power cut must not undo it. Windows cannot do this.
    with contextlib.suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _checked(document: dict[str, Any], path: Path, kind: str) -> dict[str, Any]:
    if document["kind"] != kind:
        raise _unreadable(path, kind)
    if document["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {document['format_version']}, and this flwr_vfl reads up "
            f"to {FORMAT_VERSION}. Upgrade flwr_vfl."
        )
    return {k: v for k, v in document.items() if k not in ("kind", "format_version", "checksum")}


def _migrate(
    path: Path, header: Mapping[str, Any], fields: dict[str, Any], tensors: dict[str, Tensor]
) -> None:
    def read(other: Path, kind: str) -> dict[str, Any]:
        return load_json(other, kind) if other.suffix == ".json" else load(other, kind)[0]

    if (version := header["format_version"]) < FORMAT_VERSION:
        migrate(header["kind"], OldFile(path, version, fields, tensors, read))


def _checksum(fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the fields as JSON, then of each tensor by name."""
    digest = hashlib.sha256(json.dumps(fields).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _verify(document: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    stored = document.pop("checksum", None)
    is_format_1 = stored is None and document["format_version"] == 1
    if not is_format_1 and stored != _checksum(document, tensors):
        raise ValueError("wrong checksum")


def _unreadable(path: Path, kind: str) -> InputError:
    cause = "is damaged or is not" if path.exists() else "is missing: it should be"
    advice = _ADVICE.get(kind, "Restore it or train again.")
    return InputError(f"{path} {cause} a flwr_vfl {kind} file. {advice}")
