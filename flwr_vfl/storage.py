"""Atomic, versioned saves. Files are safetensors or JSON, so nothing is ever unpickled."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from flwr_vfl.errors import InputError

FORMAT_VERSION = 1


def write_bytes(path: Path, content: bytes, *, private: bool = True) -> None:
    """Replace `path` in one step: a kill or a full disk leaves the previous file whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if not private:
                Path(draft).chmod(0o644)
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another folder."
        ) from error


def save(
    path: Path, kind: str, fields: Mapping[str, Any], tensors: Mapping[str, Tensor] | None = None
) -> None:
    """Write JSON `fields` and `tensors` into one safetensors file that only its owner can read."""
    header = json.dumps({"kind": kind, "format_version": FORMAT_VERSION, **fields})
    # Copied because safetensors refuses tensors that share memory, as tied weights do.
    copies = {k: v.detach().cpu().contiguous().clone() for k, v in (tensors or {}).items()}
    write_bytes(path, safetensors.torch.save(copies, {"flwr_vfl": header}))


def load(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read back what `save` wrote, as ``(fields, tensors)``."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            fields = _checked(json.loads(file.metadata()["flwr_vfl"]), path, kind)
            return fields, {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise _unreadable(path, kind) from error


def save_json(path: Path, kind: str, fields: Mapping[str, Any]) -> None:
    """Write a JSON document for people and other programs. It must hold no secret."""
    document = {"kind": kind, "format_version": FORMAT_VERSION, **fields}
    text = json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False)
    write_bytes(path, f"{text}\n".encode(), private=False)


def load_json(path: Path, kind: str) -> dict[str, Any]:
    """Read back what `save_json` wrote."""
    try:
        return _checked(json.loads(path.read_bytes()), path, kind)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _unreadable(path, kind) from error


def keep_secret(folder: Path, candidate: bytes) -> bytes:
    """Return the secret in `folder`, which is `candidate` only if the folder had none."""
    path = folder / "secret.safetensors"
    if not path.exists():
        save(path, "secret", {"secret": candidate.hex()})
    return bytes.fromhex(load(path, "secret")[0]["secret"])


def pack_json(value: Any) -> Tensor:
    """Return JSON as a tensor of bytes, for lists too long for a file's header."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def unpack_json(tensor: Tensor) -> Any:
    """Read back what `pack_json` made."""
    return json.loads(tensor.cpu().numpy().tobytes())


def nest(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Put `tensors` under `prefix`, so that several parts can share one file."""
    return {f"{prefix}/{key}": value for key, value in tensors.items()}


def unnest(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Take out the part that `nest` put under `prefix`."""
    start = f"{prefix}/"
    return {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}


def _checked(document: dict[str, Any], path: Path, kind: str) -> dict[str, Any]:
    if document["kind"] != kind:
        raise _unreadable(path, kind)
    if document["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {document['format_version']}, and this flwr_vfl reads up "
            f"to {FORMAT_VERSION}. Upgrade flwr_vfl."
        )
    return {k: v for k, v in document.items() if k not in ("kind", "format_version")}


def _unreadable(path: Path, kind: str) -> InputError:
    cause = "is damaged or is not" if path.exists() else "is missing: it should be"
    return InputError(f"{path} {cause} a flwr_vfl {kind} file. Restore it or train again.")
