"""A party's ClientApp.

A SuperNode starts a new process for every message, so nothing heavy is imported until a message
needs it. A greeting does not, and a node that is no party gets nothing but greetings.
"""

import gc
import sys
from collections.abc import Callable, Sequence
from functools import partial
from logging import WARNING
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.common.logger import log

from flwr_vfl.errors import InputError
from flwr_vfl.protocol import envelope
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.settings import read_toml

if TYPE_CHECKING:
    from flwr_vfl.clients.node import PartyNode

T = TypeVar("T")

NODE_CONFIG_KEY = "vfl-party"

_REQUESTS = (
    envelope.MATCH,
    envelope.START,
    envelope.STEP,
    envelope.FINISH,
    envelope.LOOKUP,
)
_OBJECTS_BETWEEN_COLLECTIONS = 500_000


def party_app(app: ClientApp | None = None, simulated: Sequence[str | Path] = ()) -> ClientApp:
    """Return a ClientApp that acts as the party its SuperNode's node config names.

    Parameters
    ----------
    app : ClientApp, optional
        An existing app to add the handlers to. They have actions of their own, so its handlers
        stay as they are, and its app-wide mods wrap the new ones too.
    simulated : sequence of path
        Each party's ``party.toml``, for a simulation, whose nodes have no config of their own. A
        node whose config names no party takes the one at its ``partition-id``.
    """
    if isinstance(simulated, str | Path):
        raise InputError(f"'simulated' is a list with a file for each party: [{str(simulated)!r}].")
    return add_file_handlers(app or ClientApp(), partial(_file_of_node, tuple(simulated)))


def simulated_party(parties: Sequence[T], context: Context) -> T:
    """Return the one of `parties` that a simulated node stands for, by its ``partition-id``."""
    partition = int(context.node_config["partition-id"])
    if not 0 <= partition < len(parties):
        raise InputError(f"There are {len(parties)} parties, so node {partition} stays idle.")
    return parties[partition]


def add_file_handlers(app: ClientApp, locate: Callable[[Context], Path]) -> ClientApp:
    """Make `app` the party whose ``party.toml`` is where `locate` says.

    The file is read for every message, so a new data set needs no restart.
    """

    def name_of(context: Context) -> str:
        # The rest is checked by the next request, which the label holder can blame on this name.
        path = locate(context)
        if not isinstance(name := read_toml(path).get("name"), str):
            raise InputError(f"{path}: the key 'name' is missing. Add it.")
        return name

    def resolve(context: Context) -> "PartyNode":
        if "torch" not in sys.modules:
            # Collecting garbage while torch is imported takes a third of a fresh process's time.
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        from flwr_vfl.clients.config import load_party

        return load_party(locate(context))

    return add_handlers(app, resolve, name_of)


def add_handlers(
    app: ClientApp,
    resolve: Callable[[Context], "PartyNode"],
    name_of: Callable[[Context], str] | None = None,
) -> ClientApp:
    """Add a handler for each request to `app`.

    Parameters
    ----------
    resolve : callable
        Says which party a node is.
    name_of : callable, optional
        A quicker way to that party's name.
    """

    def greet(message: Message, context: Context) -> Message:
        # Answered in any protocol version, so that the label holder can say who is incompatible.
        name = name_of(context) if name_of else resolve(context).name
        try:
            envelope.verify(message.content)
        except envelope.ProtocolVersionError as error:
            log(WARNING, "flwr_vfl: The label holder speaks %s.", error)
        return Message(envelope.seal({"party": name}, {}), reply_to=message)

    def answer(message: Message, context: Context) -> Message:
        node = resolve(context)
        from flwr_vfl.clients.replies import reply_to

        return reply_to(message, node)

    for kind, handler in {envelope.HELLO: greet, **dict.fromkeys(_REQUESTS, answer)}.items():
        category, action = kind.split(".")
        getattr(app, category)(action)(_guarded(handler))
    return app


def _guarded(
    handler: Callable[[Message, Context], Message],
) -> Callable[[Message, Context], Message]:
    def handle(message: Message, context: Context) -> Message:
        try:
            return handler(message, context)
        except Exception as error:
            # Flower would send the text to the server. Without its config a party has no store,
            # so it goes to the SuperNode's console.
            log(WARNING, "flwr_vfl: %s", error)
            return Refusal.BAD_DATA.reply_to(message)

    return handle


def _file_of_node(simulated: Sequence[str | Path], context: Context) -> Path:
    # Run config is the submitter's, so it is never consulted.
    if NODE_CONFIG_KEY in context.node_config:
        return Path(str(context.node_config[NODE_CONFIG_KEY])).expanduser()
    if simulated and "partition-id" in context.node_config:
        return Path(simulated_party(simulated, context)).expanduser()
    raise InputError(
        f"This node is not a party. Start its SuperNode with --node-config "
        f"'{NODE_CONFIG_KEY}=\"party.toml\"', or for a simulation list the parties' files in "
        "party_app(simulated=[...])."
    )
