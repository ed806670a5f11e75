"""Bring what an earlier stored format holds into today's form, as it is loaded.

No file is rewritten. `flwr_vfl.defenses.format_1` has the one thing that cannot be migrated, the
way in which a model of format 1 purifies.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flwr_vfl.randomness import derive_key
from flwr_vfl.store.layout import HolderModelFiles, HolderStore

Fields = dict[str, Any]

# The label holder's keys that format 1 lacks, with the values that it behaved as.
_SINCE_FORMAT_1: Fields = {
    "placeholders": [],
    "merge_labels": {},
    "weight": None,
    "learner": {"use": "bottom", "settings": {}},
    "monotone": {},
    "scorecard": False,
    "max_influence": None,
}
_SINCE_FORMAT_2: Fields = {"gradient_epsilon": "off"}
_BUILT_IN_HOOKS = {
    "laplace": "LaplaceNoise",
    "sparsify": "Sparsification",
    "quarantine": "Quarantine",
}


@dataclass
class OldFile:
    """A file's content, to be changed in place. `read` returns the fields of any other file."""

    path: Path
    version: int
    fields: Fields
    tensors: dict[str, Tensor]
    read: Callable[[Path, str], Fields]


def migrate(kind: str, file: OldFile) -> None:
    """Change the content of a file of this kind into what today's code would have written."""
    if step := _STEPS.get(kind):
        step(file)


def _manifest(file: OldFile) -> None:
    fields = file.fields
    fields["format"] = 2 if fields.get("hooks") is not None else 1
    fields["settings"] = _SINCE_FORMAT_1 | _SINCE_FORMAT_2 | fields["settings"]
    if fields["format"] == 1:
        uses = (re.split("[:.>]", hook["use"])[-1] for hook in fields["settings"]["hooks"])
        names = (_BUILT_IN_HOOKS.get(use, use) for use in uses)
        # A name in lower case is a factory's, whose class is unknown.
        fields["hooks"] = [name if name.lstrip("_")[:1].isupper() else None for name in names]


def _model(file: OldFile) -> None:
    tensors = file.tensors
    for key in [key for key in tensors if key.endswith("/envelope.centre")]:
        ones = torch.ones_like(tensors[key])
        tensors[key.replace("centre", "extremes")] = torch.stack([ones, -ones])
    if file.version > 1:
        return
    settings = file.read(HolderModelFiles(file.path.parent).manifest, "manifest")["settings"]
    if settings["defense"] == "rvfr":
        # Recovery and purification were one hook, so the consensus came one place earlier.
        recovery, before, now = (f"hooks/{len(settings['hooks']) + n}/" for n in (1, 2, 3))
        for key in [key for key in tensors if key.startswith(before)]:
            tensors[key.replace(before, now, 1)] = tensors.pop(key)
        # A row with one block took the thresholds of a row with two, and now has its own.
        if (thresholds := tensors[key := f"{recovery}own.alarms.thresholds"]).shape[1] > 1:
            tensors[key] = torch.cat([thresholds, thresholds[-1:]])


def _checkpoint(file: OldFile) -> None:
    fields, store = file.fields, HolderStore(file.path.parents[2])
    secret = bytes.fromhex(file.read(store.secret, "secret")["secret"])
    fields["digest"] = derive_key(secret, json.dumps(fields["job"], sort_keys=True)).hex()
    fields["format"] = 2 if "placeholders" in fields["job"] else 1
    fields["job"] = _SINCE_FORMAT_1 | _SINCE_FORMAT_2 | fields["job"]


def _party_model(file: OldFile) -> None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        file.fields["name"] = json.loads(file.path.with_name("name.json").read_bytes())["name"]


_STEPS = {
    "manifest": _manifest,
    "model": _model,
    "checkpoint": _checkpoint,
    "party model": _party_model,
}
