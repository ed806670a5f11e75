"""Simulated parties: their ClientApp, and their own logs as the source of detailed errors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import Context
from flwr.clientapp import ClientApp

from flwr_vfl.clients.app import add_handlers, simulated_party
from flwr_vfl.clients.node import PartyNode
from flwr_vfl.clients.store import Store
from flwr_vfl.errors import InputError, PartyError
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.simulation.job import Job, secret_of
from flwr_vfl.simulation.runtimes.local import LocalGrid
from flwr_vfl.store.layout import JobFolder

if TYPE_CHECKING:
    from flwr_vfl.data.table import Table


def party_store(out: Path, name: str, secret: bytes | None = None) -> Store:
    """Return the store of a simulated party."""
    return Store(JobFolder(out).party(name).folder, secret)


def party_node(job: Job, name: str, *, resident: bool = False) -> PartyNode:
    """Return one of the job's parties. Its versions are capped only if the job says so."""
    store = party_store(job.out, name, secret_of(job, "party", name))
    party = job.parties[name]
    if "max_versions_per_month" not in party.model_fields_set:
        party = party.model_copy(update={"max_versions_per_month": None})
    return PartyNode(name, party, store, resident=resident)


def read_party(job: Job, name: str) -> "Table":
    """Return the rows that one of the job's parties would train on."""
    try:
        return party_node(job, name).dataset(job.dataset).table
    except RefusedError as error:
        raise InputError(str(error), error.key) from None


def simulated_party_app(job_of: Callable[[Context, int], Job]) -> ClientApp:
    """Return a ClientApp on which partition ``i`` is a job's ``i``-th party by name.

    For simulations only, whose nodes have no config of their own. Deploy `party_app` instead.

    Parameters
    ----------
    job_of : callable
        Given a node's context and the number of nodes, returns the job; see `Job.from_context`.
    """

    def resolve(context: Context) -> PartyNode:
        job = job_of(context, int(context.node_config["num-partitions"]))
        return party_node(job, simulated_party(job.names, context))

    return add_handlers(ClientApp(), resolve)


def local_grid(nodes: Sequence[PartyNode], kind: type[LocalGrid] = LocalGrid) -> LocalGrid:
    """Return a grid in this process with these parties on it."""
    return kind(add_handlers(ClientApp(), partial(simulated_party, nodes)), len(nodes))


def about_party(name: str, problem: str, key: str) -> str:
    """Return a party's problem under its name, and where to write the `key` that resolves it."""
    where = f" For this party alone, the key is parties.{name}.{key}." if key else ""
    return f"Party '{name}': {problem}{where}"


def _with_detail(error: PartyError, entry: Mapping[str, str]) -> PartyError:
    """Return `error` with what the party's log `entry` says about it."""
    if error.code != Refusal.FAILED.name:
        message = about_party(error.party, entry["detail"], entry.get("key", ""))
        return PartyError(message, error.party, error.code)
    # Most often it is the user's own module or hook, and a failed first run leaves no log behind.
    message = f"Party '{error.party}' failed with {entry['cause']}"
    failure = PartyError(message, error.party, error.code)
    failure.add_note(entry["detail"])
    return failure


@contextmanager
def own_logs(stores: Mapping[str, Store]) -> Iterator[list[str]]:
    """Read what the parties logged meanwhile. No message carries it, but one user owns all sides.

    A refusal is raised again with the party's own detail. On success, the list that was yielded
    gets the parties' notes.
    """
    offsets = {name: store.log_size for name, store in stores.items()}
    notes: list[str] = []
    try:
        yield notes
    except PartyError as error:
        party = error.party
        refusals = stores[party].read_log("refusal", offsets[party]) if party in stores else []
        if refusals and refusals[-1]["code"] == error.code:
            raise _with_detail(error, refusals[-1]) from None
        raise
    for name, store in stores.items():
        notes += [f"{name}: {entry['text']}" for entry in store.read_log("note", offsets[name])]
        store.forget_matches()
