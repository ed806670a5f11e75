"""Register a party's key with the SuperLink, and pin the party's name to that node."""

import stat
from pathlib import Path

import tomlkit

from flwr_vfl.deployment.flower_command import ask_flwr
from flwr_vfl.deployment.label_holder import LabelHolderFile
from flwr_vfl.errors import InputError, VflError
from flwr_vfl.settings import read_toml, suggest
from flwr_vfl.store import storage


def register(party: str, key: Path, superlink: str | None, file: Path) -> int:
    """Register the public `key`, write the node's id under ``[pins]`` in `file`, and return it."""
    parties = LabelHolderFile.parse(read_toml(file), str(file)).parties
    if party not in parties:
        raise InputError(
            f"{file}: 'parties' does not list {party!r:.80}. If it is a new partner, add it there "
            f"first. {suggest(party, list(parties))}"
        )
    if not key.is_file():
        raise InputError(f"{key} does not exist. Give the node-key.pub that '{party}' sent.")
    answer = ask_flwr("supernode", "register", str(key), *([superlink] if superlink else []))
    if "node-id" not in answer:
        reason = " ".join(answer.get("error-message", "").split())
        raise VflError(f"The key in {key} was not registered. Flower says: {reason}")
    document = tomlkit.parse(file.read_text(encoding="utf-8-sig"))
    document.setdefault("pins", {})[party] = node = int(answer["node-id"])
    is_private = not file.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)
    storage.write_bytes(file.resolve(), tomlkit.dumps(document).encode(), private=is_private)
    return node
