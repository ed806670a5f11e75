"""Answer every message soon, so that long work holds up no live call and looks like no death.

A SuperNode takes one message at a time, from all runs together, and reports nothing if no process
picks it up. So long work goes on in the background, and the label holder is told to ask again.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from flwr_vfl.protocol import envelope
from flwr_vfl.protocol.refusals import Refusal

_MOST_UNCOLLECTED = 16
# Most lookups only read a table's key. The threads that wait to seal a table must leave them room.
_LOOKUP_THREADS = 8
_REQUEST_SECONDS, _POLL_SECONDS = 2.0, 0.1
# For this long after a lookup, another is expected, and a training does not keep the node waiting.
_LIVE_SECONDS = 30


class PollingApp:
    """Wraps a party's `app` in a process that stays alive between messages."""

    def __init__(self, app: ClientApp, seconds: float = _REQUEST_SECONDS) -> None:
        self._app, self._seconds = app, seconds
        self._training, self._lookups = ThreadPoolExecutor(1), ThreadPoolExecutor(_LOOKUP_THREADS)
        self._pending: dict[tuple[int, str], Future[Message]] = {}
        self._live_until = 0.0

    def __call__(self, message: Message, context: Context) -> Message:
        """Return the reply to `message`, or after at most `seconds` a note that it is pending."""
        metadata, seconds = message.metadata, self._seconds
        if metadata.message_type == envelope.HELLO:
            reply = self._app(message, context)
            if reply.has_error():
                return reply
            fields = envelope.parse_header(envelope.verify(reply.content)[0])
            return Message(envelope.seal(fields | {"polls": True}, {}), reply_to=message)
        if metadata.message_type == envelope.POLL:
            fields = envelope.parse_header(envelope.verify(message.content)[0])
            key, seconds = (
                (metadata.run_id, str(fields.get("request"))),
                min(seconds, _POLL_SECONDS),
            )
            if (work := self._pending.pop(key, None)) is None:
                return Refusal.FAILED.reply_to(message)
        else:
            key = metadata.run_id, metadata.message_id
            workers = self._training
            if metadata.message_type == envelope.LOOKUP:
                workers, self._live_until = self._lookups, time.monotonic() + _LIVE_SECONDS
            elif time.monotonic() < self._live_until:
                seconds = min(seconds, _POLL_SECONDS)
            work = workers.submit(self._app, message, context)
        try:
            reply = work.result(seconds)
        except TimeoutError:
            self._pending = dict([*self._pending.items(), (key, work)][-_MOST_UNCOLLECTED:])
            return Refusal.PENDING.reply_to(message)
        if reply.has_error():
            return Message(reply.error, reply_to=message)
        return Message(reply.content, reply_to=message)
