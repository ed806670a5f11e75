"""A party's Flower handlers. Whatever goes wrong, only a code and a fixed sentence go back."""

import contextlib
import traceback
from collections.abc import Callable
from logging import WARNING

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.logger import log

from flwr_vfl.clients.config import party_of_node
from flwr_vfl.clients.node import PartyNode
from flwr_vfl.errors import InputError
from flwr_vfl.protocol.messages import REQUESTS, Hello, Request
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.protocol.wire import ProtocolVersionError, pack, size_of, unpack

Resolver = Callable[[Context], PartyNode]


def party_app(app: ClientApp | None = None) -> ClientApp:
    """Return a ClientApp that acts as the party its SuperNode's node config names.

    Parameters
    ----------
    app : ClientApp, optional
        An existing app to add the handlers to. They have actions of their own, so its handlers
        stay as they are, and its app-wide mods wrap the new ones too.
    """
    return add_handlers(app or ClientApp(), party_of_node)


def add_handlers(app: ClientApp, resolve: Resolver) -> ClientApp:
    """Add a handler for each request to `app`. `resolve` says which party a node is."""
    for kind in REQUESTS:
        category, action = kind.message_type.split(".")
        getattr(app, category)(action)(_handler(kind, resolve))
    return app


def _handler(kind: type[Request], resolve: Resolver) -> Callable[[Message, Context], Message]:
    def handle(message: Message, context: Context) -> Message:
        try:
            node = resolve(context)
        except Exception as error:
            # Without its config a party has no store, so this goes to the SuperNode's console.
            log(WARNING, "flwr_vfl: %s", error)
            return _refuse(Refusal.BAD_DATA, message)
        try:
            reply, encoding = node.answer(_read(kind, message.content, node))
            return Message(pack(reply, encoding), reply_to=message)
        except RefusedError as error:
            refusal, detail = error.refusal, str(error)
        except InputError as error:
            refusal, detail = Refusal.BAD_DATA, str(error)
        except Exception:
            refusal, detail = Refusal.FAILED, traceback.format_exc()
        with contextlib.suppress(OSError):
            node.store.log("refusal", request=kind.__name__, code=refusal.name, detail=detail)
        return _refuse(refusal, message)

    return handle


def _read(kind: type[Request], content: RecordDict, node: PartyNode) -> Request:
    if size_of(content) > node.party.max_request_mb * 2**20:
        raise RefusedError(Refusal.TOO_LARGE)
    try:
        return unpack(kind, content)
    except ProtocolVersionError as error:
        if kind is Hello:
            # Answered in any version, so that the label holder can say who is incompatible.
            return Hello()
        raise RefusedError(Refusal.PROTOCOL, f"The label holder speaks {error}.") from error
    except ValueError as error:
        raise RefusedError(Refusal.MALFORMED, f"A malformed request: {error}") from error


def _refuse(refusal: Refusal, message: Message) -> Message:
    return Message(Error(int(refusal), refusal.sentence), reply_to=message)
