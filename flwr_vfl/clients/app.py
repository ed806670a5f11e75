"""A party's ClientApp.

A SuperNode starts a new process for every message, so nothing heavy is imported until a message
needs it. A greeting does not, and a node that is no party gets nothing but greetings.
"""

import gc
import sys
from collections.abc import Callable
from logging import WARNING
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.common.logger import log

from flwr_vfl.errors import InputError
from flwr_vfl.protocol import envelope
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.settings import read_toml

if TYPE_CHECKING:
    from flwr_vfl.clients.node import PartyNode

NODE_CONFIG_KEY = "vfl-party"

_REQUESTS = (
    envelope.MATCH,
    envelope.START,
    envelope.STEP,
    envelope.FINISH,
    envelope.PREDICT,
    envelope.LOOKUP,
)
_OBJECTS_BETWEEN_COLLECTIONS = 500_000


def party_app(app: ClientApp | None = None) -> ClientApp:
    """Return a ClientApp that acts as the party its SuperNode's node config names.

    Parameters
    ----------
    app : ClientApp, optional
        An existing app to add the handlers to. They have actions of their own, so its handlers
        stay as they are, and its app-wide mods wrap the new ones too.
    """
    return add_file_handlers(app or ClientApp(), _file_of_node)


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
        greeting = envelope.offer(
            envelope.seal({"party": name}, {}), [envelope.LOOKUPS, envelope.ONE_SHOT]
        )
        return Message(greeting, reply_to=message)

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


def _file_of_node(context: Context) -> Path:
    # Run config is the submitter's, so it is never consulted.
    if NODE_CONFIG_KEY not in context.node_config:
        raise InputError(
            f"This SuperNode is not a party. Start it with --node-config "
            f"'{NODE_CONFIG_KEY}=\"party.toml\"' to make it one."
        )
    return Path(str(context.node_config[NODE_CONFIG_KEY])).expanduser()
