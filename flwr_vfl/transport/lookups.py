"""The label holder's conversations that get a party's embeddings for some ids."""

import contextlib
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flwr_vfl.errors import PartyError
from flwr_vfl.protocol.encoding import unpack_rows
from flwr_vfl.protocol.messages import Lookup, LookupReply, Matching
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.protocol.wire import unpack
from flwr_vfl.store import storage
from flwr_vfl.store.erasures import ErasureWatch
from flwr_vfl.transport.dispatch import Conversation
from flwr_vfl.transport.requests import invalid_answer
from flwr_vfl.transport.rows import Ids, PartyRows, RowCache

if TYPE_CHECKING:
    from flwr_vfl.protocol.sealing import Bytes, Query
    from flwr_vfl.transport.tables import TableCopy

# A batch skips the ids whose keys it has from an earlier one. A smaller call never does, however
# many share an exchange, so that the party cannot tell a returning applicant from a new one.
BATCH_IDS = 1000

_ATTEMPTS = 3


@dataclass(frozen=True)
class LookupPlan:
    """What the conversations with all parties of one model have in common.

    Attributes
    ----------
    store : Path
        The label holder's.
    halves : mapping
        By party, the model's id and digest, as a `ModelRequest` has them.
    widths, weights : mapping
        By party, what its answers must have.
    """

    store: Path
    halves: Mapping[str, tuple[str, str]]
    widths: Mapping[str, int]
    weights: Mapping[str, str | None]
    dataset: str
    matching: Matching
    precision: str
    cache_seconds: float


class _Asked:
    """Some ids, and the forms in which they travel, each made once for all parties."""

    def __init__(self, ids: Ids) -> None:
        self.ids, self.token = ids, secrets.token_hex(16)
        self._queries: dict[bytes, Query] = {}

    @cached_property
    def plain(self) -> Tensor:
        return storage.pack_json(self.ids.tolist())

    @cached_property
    def inputs(self) -> "Bytes":
        from flwr_vfl.protocol.sealing import as_rows, input_of

        return as_rows(bytearray().join(map(input_of, self.ids)), 32)

    def query(self, which: NDArray[np.bool_]) -> "Query":
        from flwr_vfl.protocol.sealing import Query

        if (name := np.packbits(which).tobytes()) not in self._queries:
            self._queries[name] = Query([row.tobytes() for row in self.inputs[which]])
        return self._queries[name]


class Lookups:
    """Begins conversations, and caches their results."""

    def __init__(self, plan: LookupPlan) -> None:
        self._plan = plan
        self.caches = {party: RowCache(plan.cache_seconds) for party in plan.weights}
        self._copies: dict[str, TableCopy] = {}
        self._latest: tuple[_Asked, set[str]] | None = None
        self._erasures = ErasureWatch(plan.store)

    def drop_erased(self) -> None:
        """Drop all that is in memory about single rows, if ids were removed from the store."""
        if self._erasures.has_news():
            self._copies, self._latest = {}, None
            for cache in self.caches.values():
                cache.clear()

    def none(self, party: str, count: int) -> PartyRows:
        """Return the party's rows for `count` ids that it does not hold."""
        return PartyRows.none(count, self._plan.widths[party], self._plan.precision)

    def converse(self, party: str, ids: Ids, smallest_call: int) -> Conversation:
        """Get the party's rows for `ids`, which come from calls of at least `smallest_call`."""
        asked = self._asked(party, ids)
        if self._plan.matching == "plain":
            rows = yield from self._look_up_plain(party, asked)
        else:
            rows = yield from self._look_up_hidden(party, asked, smallest_call > BATCH_IDS)
        self.caches[party].add(ids, rows)
        return rows

    def _asked(self, party: str, ids: Ids) -> _Asked:
        """Share the last query with this party, unless it would then see the same one twice."""
        asked, parties = self._latest or (None, set())
        if asked is None or party in parties or not np.array_equal(asked.ids, ids):
            asked, parties = self._latest = _Asked(ids), set()
        parties.add(party)
        return asked

    def _about(self, party: str, asked: _Asked) -> dict[str, Any]:
        model, manifest = self._plan.halves[party]
        return {"party": party, "model": model, "manifest": manifest, "token": asked.token}

    def _look_up_plain(self, party: str, asked: _Asked) -> Conversation:
        ids = asked.plain
        message = yield Lookup(**self._about(party, asked), dataset=self._plan.dataset, ids=ids)
        with _checking(party):
            reply = unpack(LookupReply, message.content)
            if reply.held is None or reply.rows is None or len(reply.held) != len(asked.ids):
                raise ValueError("the reply does not cover the query")
            return self._unpacked(party, reply, reply.held.numpy(), reply.rows.numpy())

    def _look_up_hidden(self, party: str, asked: _Asked, is_batch: bool) -> Conversation:
        from flwr_vfl.protocol.sealing import SECRET_BYTES
        from flwr_vfl.transport.tables import TableCopy

        plan, count = self._plan, len(asked.ids)
        if (copy := self._copies.get(party)) is None:
            model = plan.halves[party][0]
            copy = self._copies[party] = TableCopy(plan.store, model, plan.dataset, party)
        known, keys = np.zeros(count, bool), np.zeros((count, SECRET_BYTES), np.uint8)
        if is_batch:
            known, recalled = copy.recall(asked.inputs)
            keys[known] = recalled
        # The table that `keys` are for. Another conversation may replace the copy meanwhile.
        table, repeated = copy.name, int(known.sum())
        for _ in range(_ATTEMPTS):
            query = asked.query(new := ~known)
            message = yield Lookup(
                **self._about(party, asked),
                dataset=plan.dataset,
                blinded=torch.from_numpy(query.blinded),
                table=copy.name,
                repeated=repeated,
            )
            with _checking(party):
                reply = unpack(LookupReply, message.content)
                self._check_weights(party, reply.weights)
                if reply.table is None or reply.evaluated is None:
                    raise ValueError("the reply names no table")
                keys[new] = query.finalize(reply.evaluated.numpy(), reply.table)[:, :SECRET_BYTES]
                if reply.table != copy.name and reply.rows is not None:
                    copy.replace(reply.table, reply.rows.numpy())
                    self.caches[party].clear()
                # If the party has sealed a new table meanwhile, the keys that were recalled or
                # just received may be for the old one. Those ids are asked about again.
                known = (new | (reply.table == table)) & (reply.table == copy.name)
                table, repeated = reply.table, 0
                if is_batch and (new & known).any():
                    copy.remember(asked.inputs[new], keys[new])
                if known.all() and table == copy.name:
                    return self._unpacked(party, reply, *copy.open(keys))
        refusal = Refusal.DATA_CHANGED
        raise PartyError(f"The party '{party}' refused: {refusal.sentence}", party, refusal.name)

    def _unpacked(
        self, party: str, reply: LookupReply, held: NDArray[np.bool_], packed: "Bytes"
    ) -> PartyRows:
        rows = self.none(party, len(held))
        self._check_weights(party, reply.weights)
        embeddings, extra = unpack_rows(packed, reply.width, reply.precision)
        rows.held = held
        if _place(rows, embeddings) and extra.shape[1]:
            rows.extra[held] = np.array([row.tobytes() for row in extra], dtype=object)
        return rows

    def _check_weights(self, party: str, weights: str | None) -> None:
        if weights != self._plan.weights[party]:
            refusal = Refusal.OTHER_MODEL
            raise PartyError(
                f"The party '{party}' differs: {refusal.sentence}", party, refusal.name
            )


def _place(rows: PartyRows, embeddings: NDArray[Any]) -> bool:
    """Give the held rows their embeddings if those have the right form, and else NaN."""
    shape = int(rows.held.sum()), rows.embeddings.shape[1]
    fits = embeddings.shape == shape and embeddings.dtype.kind == "f"
    with np.errstate(over="ignore", invalid="ignore"):
        rows.embeddings[rows.held] = embeddings if fits else np.nan
    return fits


@contextlib.contextmanager
def _checking(party: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise invalid_answer(party) from error
