"""A Flower grid whose nodes live in this process."""

import itertools
from collections.abc import Iterable

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from flwr_vfl.flower import Run
from flwr_vfl.protocol.wire import address

_FIRST_NODE_ID = 100


class LocalGrid(Grid):
    """Runs `app` for each message as it is pushed, with the node config of a simulation."""

    is_in_process = True

    def __init__(self, app: ClientApp, nodes: int) -> None:
        self._app, self._run = app, Run.create_empty(0)
        self._numbers = itertools.count()
        self._replies: dict[str, Message] = {}
        self._contexts = {
            node: Context(0, node, {"partition-id": i, "num-partitions": nodes}, RecordDict(), {})
            for i, node in enumerate(range(_FIRST_NODE_ID, _FIRST_NODE_ID + nodes))
        }

    def set_run(self, run: Run) -> None:
        """Set the run that this grid belongs to."""
        self._run = run

    @property
    def run(self) -> Run:
        """The run that this grid belongs to."""
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        """Return a message for a node."""
        return address(content, message_type, dst_node_id)

    def get_node_ids(self) -> Iterable[int]:
        """Return the nodes' ids."""
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Have each message answered, and return their ids. Unknown nodes get none."""
        ids = []
        for message in messages:
            if (context := self._contexts.get(message.metadata.dst_node_id)) is not None:
                ids.append(str(next(self._numbers)))
                # These have no setters. After a simulation on Ray, Flower goes on giving every
                # new message in this process that simulation's run id.
                vars(message.metadata).update(_message_id=ids[-1], _run_id=self._run.run_id)
                self.dispatch(message, context)
        return ids

    def dispatch(self, message: Message, context: Context) -> None:
        """Run the app on one message, and keep its reply to be pulled."""
        self._replies[message.metadata.message_id] = self._app(message, context)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Return the replies to these messages, once each."""
        return [self._replies.pop(id_) for id_ in message_ids if id_ in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        """Push messages and return their replies."""
        return self.pull_messages(self.push_messages(messages))
