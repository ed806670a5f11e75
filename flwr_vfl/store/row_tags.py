"""Which stored row is whose, so that a person's rows can be found again and removed.

A store names rows by position. A model's folder pairs each position with a *tag*, 8 bytes of a
keyed hash of the id. So the store holds no list of ids, but with its secret it can test any id.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flwr_vfl.randomness import derive_key
from flwr_vfl.store import storage


def tags_of(ids: Iterable[str], secret: bytes) -> Tensor:
    """Return one int64 for each id. Padding around an id does not count."""
    key = derive_key(secret, "row tags")
    texts = (text.strip().encode(errors="replace") for text in ids)
    digests = (hashlib.blake2b(text, key=key, digest_size=8).digest() for text in texts)
    return torch.from_numpy(np.frombuffer(b"".join(digests), "<i8").copy())


def save_tags(path: Path, ids: Iterable[str], secret: bytes, rows: Tensor | None = None) -> None:
    """Write the tags of a model's `ids`, whose positions are `rows` or else 0, 1, 2 and so on.

    Ids with capitals are also tagged in lower case, by which one in the wrong case is recognised.
    """
    ids = list(ids)
    rows = torch.arange(len(ids)) if rows is None else rows
    tensors = {"tags": tags_of(ids, secret), "rows": rows.int()}
    if (folded := [text.casefold() for text in ids]) != ids:
        tensors["folded"] = tags_of(folded, secret)
    storage.save(path, "row tags", {}, tensors)


def inherit_tags(path: Path, earlier: Path) -> None:
    """Add to the tags at `path` those that only an `earlier` model has, at negative positions."""
    own, more = (storage.load(file, "row tags")[1] for file in (path, earlier))
    added = ~torch.isin(more["tags"], own["tags"])
    tensors = {"rows": torch.cat([own["rows"], -1 - torch.arange(int(added.sum())).int()])}
    for name in (own.keys() | more.keys()) - {"rows"}:
        tensors[name] = torch.cat([own.get(name, own["tags"]), more.get(name, more["tags"])[added]])
    storage.save(path, "row tags", {}, tensors)
