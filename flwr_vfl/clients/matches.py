"""A party's side of id matching, and the rows that a later request's handles stand for."""

import hashlib
import hmac
import json
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from flwr_vfl.clients.dataset import Dataset
from flwr_vfl.clients.settings import Party
from flwr_vfl.clients.store import Store
from flwr_vfl.errors import InputError
from flwr_vfl.protocol.matching import (
    answer_query,
    check_positions,
    prove_ids,
    query_bytes,
    query_size,
)
from flwr_vfl.protocol.messages import Lookup, Match, Matches, Start
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.randomness import derive_key

if TYPE_CHECKING:
    from flwr_vfl.data.table import Table


class Matcher:
    """The only way from a request to a party's rows."""

    def __init__(self, name: str, party: Party, store: Store) -> None:
        self._name, self._party, self._store = name, party, store
        self._datasets: dict[str, Dataset] = {}

    def dataset(self, name: str) -> Dataset:
        """Return one of the party's data sets."""
        if name not in self._datasets:
            self._datasets[name] = Dataset(self._name, self._party, name)
        return self._datasets[name]

    def admit(self, request: Match | Lookup) -> Dataset:
        """Return the data set that a query is about, if its ids have a form that is allowed."""
        if request.blinded is None and self._party.private_matching_only:
            raise RefusedError(Refusal.NEEDS_PRIVATE_MATCHING)
        if (request.ids is None) == (request.blinded is None):
            raise RefusedError(Refusal.MALFORMED, "A query needs plain ids or blinded ones.")
        return self.dataset(request.dataset)

    def answer(self, request: Match, run: int) -> Matches:
        """Say which of the ids the party holds, and remember what each handle stands for."""
        dataset, asked = self.admit(request), self.count(request, run)
        fingerprint, ids = dataset.fingerprint(), dataset.table.ids.tolist()
        # Two replies under one key would show which ids they share, so it depends on all that a
        # reply is about. A repeated request must get the same handles, so on nothing else.
        own_ids = hashlib.sha256(json.dumps(ids).encode()).hexdigest()
        about = dataset.name, fingerprint.get("sha256") or "", own_ids
        key = derive_key(self._store.secret, "matching", request.token, *about, _digest(request))
        try:
            reply, rows = answer_query(request, ids, key)
        except (ValueError, RecursionError) as error:
            raise RefusedError(Refusal.MALFORMED, f"A malformed query: {error}") from error
        fields = {"purpose": "train", "dataset": dataset.name}
        saved = fields | {"fingerprint": fingerprint, "asked": asked}
        self._store.save_match(request.token, saved, torch.from_numpy(rows))
        self._store.log("match", **fields, ids_asked=asked)
        return reply

    def rows(self, request: Start) -> tuple[dict[str, Any], Tensor, "Table"]:
        """Return a training's match, and the rows that the request's handles stand for."""
        match, rows = self._store.load_match(token := request.model)
        if len(request.handles) > match["asked"]:
            raise RefusedError(Refusal.NOT_ALLOWED, "The request goes beyond what was matched.")
        check_positions(request.handles, len(rows))
        dataset = self.dataset(match["dataset"])
        dataset.check_unchanged(match["fingerprint"])
        rows = rows[request.handles]
        table = dataset.table.take(rows.numpy())
        dataset.forget()
        if not hmac.compare_digest(request.proof, prove_ids(token, table.ids.tolist())):
            raise RefusedError(Refusal.NOT_ALLOWED, "The label holder does not know these ids.")
        if not table.has_features:
            raise InputError(f"{table.name} has no column but the id. Add the party's features.")
        return match, rows, table

    def count(self, request: Match | Lookup, run: int, scope: str = "", repeated: int = 0) -> int:
        """Return how many ids a query asks about, unless that is past one of the party's caps.

        A query that is only sent again, with the same `scope`, counts once.
        """
        total = asked = query_size(request) + repeated
        query, party = _digest(request) + scope, self._party
        # The in-process runtime has no runs.
        if run and 0 < asked <= party.max_ids:
            total = self._store.count_in_run(run, query, asked, party.max_ids)
        if total > party.max_ids:
            detail = f"A run asked about {total:,} ids, and max_ids is {party.max_ids:,}."
            raise RefusedError(Refusal.TOO_MANY_IDS, detail)
        limit = party.max_ids_per_day
        if limit and asked and (total := self._store.count_today(query, asked, limit)) > limit:
            detail = f"That would be {total:,} ids today, and max_ids_per_day is {limit:,}."
            raise RefusedError(Refusal.TOO_MANY_IDS, detail)
        return asked


def _digest(request: Match | Lookup) -> str:
    return hashlib.sha256(request.dataset.encode() + b"\0" + query_bytes(request)).hexdigest()
