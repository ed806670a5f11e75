"""A Flower grid with its own clock, on which messages and processes fail as a test decides.

It fails as a SuperLink does. A dead node stays listed for a minute, and then its messages are
answered with an error. A node that comes back has lost its messages and its memory.
"""

import copy
import heapq
import itertools
from dataclasses import dataclass
from types import SimpleNamespace

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from flwr_vfl.clients.app import add_handlers
from flwr_vfl.simulation.parties import party_node
from flwr_vfl.simulation.runtimes.local import LocalGrid

LISTED_SECONDS = 60


class Killed(BaseException):
    """Stands for SIGKILL: no handler of the product may catch it."""


@dataclass
class Node:
    name: str
    app: ClientApp
    started_at: float
    died_at: float | None = None


class Network(LocalGrid):
    """The parties of `job`. Replace `on_request` and `on_reply` to make things go wrong."""

    def __init__(self, job, monkeypatch, resident=False):
        super().__init__(ClientApp(), 0)
        self.job, self.resident, self.now = job, resident, 0.0
        self.nodes, self.sent, self.pending = {}, [], {}
        self._events, self._ids = [], itertools.count(100)
        clock = SimpleNamespace(monotonic=lambda: self.now, sleep=self.sleep)
        for module in ("federation", "discovery"):
            monkeypatch.setattr(f"flwr_vfl.transport.{module}.time", clock)
        for name in job.names:
            self.start(name)

    def on_request(self, message):
        self.answer(message)

    def on_reply(self, reply):
        self._replies[reply.metadata.reply_to_message_id] = reply

    def start(self, name, node_id=None, app=None):
        """Start a node for a party of the job, or one that runs `app`, and return its id."""
        if app is None:
            party = party_node(self.job, name, resident=self.resident)
            fresh = lambda context: party_node(self.job, name)  # noqa: E731
            app = add_handlers(ClientApp(), (lambda context: party) if self.resident else fresh)
        node_id = node_id or next(self._ids)
        self.nodes[node_id] = Node(name, app, self.now)
        return node_id

    def kill(self, node_id, back_after=None, same_id=False):
        node = self.nodes[node_id]
        node.died_at = self.now
        if back_after is not None:
            self.later(back_after, self.start, node.name, node_id if same_id else None)

    def node_of(self, name):
        (node_id,) = (i for i, n in self.nodes.items() if n.name == name and n.died_at is None)
        return node_id

    def party_of(self, message):
        return self.nodes[message.metadata.dst_node_id].name

    def answer(self, message):
        node_id = message.metadata.dst_node_id
        if self.nodes[node_id].died_at is None:
            context = Context(0, node_id, {}, RecordDict(), {})
            self.on_reply(self.nodes[node_id].app(message, context))

    def later(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._numbers), action, arguments))

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < 100_000, "The label holder waits for ever."
        while self._events and self._events[0][0] <= self.now:
            _, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)

    def get_node_ids(self):
        return [
            node_id
            for node_id, node in self.nodes.items()
            if node.died_at is None or self.now - node.died_at < LISTED_SECONDS
        ]

    def get_nodes(self):
        started = {node_id: str(self.nodes[node_id].started_at) for node_id in self.get_node_ids()}
        return [SimpleNamespace(node_id=i, last_activated_at=at) for i, at in started.items()]

    def push_messages(self, messages):
        (message,) = messages
        self.sleep(0.01)
        if message.metadata.dst_node_id not in self.get_node_ids():
            return [""]
        id_ = vars(message.metadata)["_message_id"] = str(next(self._numbers))
        self.pending[id_] = message
        self.sent.append(message)
        self.on_request(message)
        return [id_]

    def pull_messages(self, message_ids):
        online = self.get_node_ids()
        for id_ in message_ids:
            if self.pending[id_].metadata.dst_node_id not in online:
                gone = Error(ErrorCode.NODE_UNAVAILABLE, "node unavailable")
                self._replies.setdefault(id_, Message(gone, reply_to=self.pending[id_]))
        return super().pull_messages(message_ids)


def damaged(message, random):
    """Return a copy of `message` with a flipped bit, a cut array or a lost record."""
    if message.has_error():
        return message
    message = copy.deepcopy(message)
    content, how = message.content, random.choice(["bit", "cut", "header", "lost"])
    arrays = [array for array in content.get("vfl.arrays", {}).values() if array.data]
    if how == "lost":
        del content["vfl"]
    elif how == "header" or not arrays:
        header = content["vfl"]["header"]
        at = random.randrange(len(header))
        content["vfl"]["header"] = header[:at] + chr(ord(header[at]) ^ 1) + header[at + 1 :]
    else:
        array = random.choice(arrays)
        data, at = bytearray(array.data), random.randrange(len(array.data))
        data[at] ^= 1 << random.randrange(8)
        array.data = bytes(data if how == "bit" else data[:at])
    return message
