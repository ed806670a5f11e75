"""Turn a message into a party's reply. If it fails, only a code and a fixed sentence go back."""

import contextlib
import traceback

from flwr.app import Message, RecordDict

from flwr_vfl.clients.node import PartyNode
from flwr_vfl.errors import InputError, explain_memory
from flwr_vfl.protocol.envelope import ProtocolVersionError, compact
from flwr_vfl.protocol.messages import REQUESTS, Lookup, Request
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.protocol.wire import pack, size_of
from flwr_vfl.schedules import unpack_request

_KINDS = {kind.message_type: kind for kind in REQUESTS}


def reply_to(message: Message, node: PartyNode) -> Message:
    """Return the answer of `node`, or a refusal whose detail stays in the party's own log."""
    kind = _KINDS[message.metadata.message_type]
    try:
        with explain_memory():
            request = _read(kind, message.content, node)
            content = pack(*node.answer(request, message.metadata.run_id))
            return Message(compact(content) if kind is Lookup else content, reply_to=message)
    except RefusedError as error:
        refusal, detail, more = error.refusal, str(error), {"key": error.key}
    except InputError as error:
        refusal, detail, more = Refusal.BAD_DATA, str(error), {"key": error.key}
    except Exception as error:
        refusal, detail = Refusal.FAILED, traceback.format_exc()
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f'File "{place.filename}", line {place.lineno}, in {place.name}'
        text = " ".join(str(error).split())
        more = {"cause": f"{type(error).__name__}: {text} ({where})"}
    with contextlib.suppress(OSError):
        node.store.log("refusal", request=kind.__name__, code=refusal.name, detail=detail, **more)
    return refusal.reply_to(message)


def _read(kind: type[Request], content: RecordDict, node: PartyNode) -> Request:
    if size_of(content) > node.party.max_request_mb * 2**20:
        raise RefusedError(Refusal.TOO_LARGE)
    try:
        return unpack_request(kind, content)
    except ProtocolVersionError as error:
        raise RefusedError(Refusal.PROTOCOL, f"The label holder speaks {error}.") from error
    except ValueError as error:
        raise RefusedError(Refusal.MALFORMED, f"A malformed request: {error}") from error
