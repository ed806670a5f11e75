"""Answer every message soon, so that the label holder can tell a slow party from a dead one.

A SuperNode takes one message at a time, and reports nothing if no process picks it up. So long
work goes on in the background, and the label holder is told to ask again.
"""

from concurrent.futures import Future, ThreadPoolExecutor

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from flwr_vfl.protocol import envelope
from flwr_vfl.protocol.refusals import Refusal

_MOST_UNCOLLECTED = 4


class PollingApp:
    """Wraps a party's `app` in a process that stays alive between messages."""

    def __init__(self, app: ClientApp, seconds: float = envelope.POLL_SECONDS) -> None:
        self._app, self._seconds, self._worker = app, seconds, ThreadPoolExecutor(1)
        self._pending: dict[tuple[int, str], Future[Message]] = {}

    def __call__(self, message: Message, context: Context) -> Message:
        """Return the reply to `message`, or after `seconds` a note that it is pending."""
        metadata = message.metadata
        if metadata.message_type == envelope.HELLO:
            reply = self._app(message, context)
            if reply.has_error():
                return reply
            fields = envelope.parse_header(envelope.verify(reply.content)[0])
            return Message(envelope.seal(fields | {"polls": True}, {}), reply_to=message)
        if metadata.message_type == envelope.POLL:
            fields = envelope.parse_header(envelope.verify(message.content)[0])
            key = metadata.run_id, str(fields.get("request"))
            if (work := self._pending.pop(key, None)) is None:
                return Refusal.FAILED.reply_to(message)
        else:
            key = metadata.run_id, metadata.message_id
            work = self._worker.submit(self._app, message, context)
        try:
            reply = work.result(self._seconds)
        except TimeoutError:
            self._pending = dict([*self._pending.items(), (key, work)][-_MOST_UNCOLLECTED:])
            return Refusal.PENDING.reply_to(message)
        if reply.has_error():
            return Message(reply.error, reply_to=message)
        return Message(reply.content, reply_to=message)
