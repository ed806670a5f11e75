"""Both halves of id matching, in the clear or by private set intersection."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from flwr_vfl.protocol.messages import Lookup, Match, Matches, Matching
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.store.storage import pack_json


def query_fields(ids: Sequence[str], matching: Matching, key: bytes) -> dict[str, torch.Tensor]:
    """Return the field of a `Match` request that carries the label holder's `ids`."""
    if matching == "plain":
        return {"ids": pack_json(list(ids))}
    from flwr_vfl.protocol import psi

    return {"blinded": torch.from_numpy(psi.blind(ids, key))}


def query_bytes(request: Match | Lookup) -> bytes:
    """Return the ids of `request` as they travelled."""
    query = request.ids if request.blinded is None else request.blinded
    return b"" if query is None else query.numpy().tobytes()


def query_size(request: Match | Lookup) -> int:
    """Return how many ids `request` asks about, without building them."""
    if request.blinded is not None:
        return len(request.blinded)
    # Each id has two quotes, and those inside it are escaped.
    text = query_bytes(request)
    return (text.count(b'"') - text.replace(b"\\\\", b"").count(b'\\"')) // 2


def plain_ids(request: Match | Lookup) -> list[str]:
    """Return the ids of a request that has them in the clear, or raise `ValueError`."""
    asked = json.loads(query_bytes(request).decode())
    if not isinstance(asked, list) or not all(isinstance(id_, str) for id_ in asked):
        raise ValueError("the ids are not a list of text")
    return asked


def answer_query(request: Match, ids: Sequence[str], key: bytes) -> tuple[Matches, np.ndarray]:
    """Return a party's reply, and for each handle the row of `ids` that it stands for."""
    if request.blinded is not None:
        from flwr_vfl.protocol import psi

        reblinded, offered, order = psi.answer(request.blinded.numpy(), ids, key)
        points = {"reblinded": torch.from_numpy(reblinded), "offered": torch.from_numpy(offered)}
        return Matches(rows=len(ids), **points), order
    row_of = {id_: row for row, id_ in enumerate(ids)}
    rows = np.array([row_of.get(id_, -1) for id_ in plain_ids(request)], dtype=np.int64)
    return Matches(rows=len(ids), held=torch.from_numpy(rows >= 0)), rows[rows >= 0]


def read_handles(reply: Matches, count: int, matching: Matching, key: bytes) -> torch.Tensor:
    """Return the party's handle for each of the `count` queried ids, or -1 where it has none."""
    if matching == "plain":
        if reply.held is None or len(reply.held) != count:
            raise ValueError("the reply does not cover the query")
        return torch.where(reply.held, reply.held.cumsum(0) - 1, -1).int()
    from flwr_vfl.protocol import psi

    if reply.reblinded is None or reply.offered is None or len(reply.reblinded) != count:
        raise ValueError("the reply does not cover the query")
    return torch.from_numpy(psi.locate(reply.reblinded.numpy(), reply.offered.numpy(), key)).int()


def prove_ids(token: str, ids: Sequence[str]) -> str:
    """Return a digest that only someone who knows all of `ids` can make.

    Private matching gives the label holder a handle for every row a party has. The proof stops
    it from asking for the embeddings of rows whose ids it does not hold.
    """
    return hashlib.sha256(json.dumps([token, *ids]).encode()).hexdigest()


def check_positions(positions: Tensor, count: int) -> None:
    """Refuse `positions` unless they are distinct numbers below `count`."""
    values = positions.numpy()
    if len(values) > count or (
        len(values)
        and (values.min() < 0 or values.max() >= count or len(set(values.tolist())) < len(values))
    ):
        raise RefusedError(Refusal.MALFORMED, "The request names rows twice, or unknown rows.")
