"""Find which node is which party. Node ids change on restart, so parties go by name."""

import time
from collections.abc import Iterable, Mapping

from flwr.app import Message
from flwr.serverapp import Grid

from flwr_vfl.errors import PartyError
from flwr_vfl.flower import node_start_times
from flwr_vfl.log import logger
from flwr_vfl.protocol.envelope import ProtocolVersionError, parse_header
from flwr_vfl.protocol.messages import Greeting, Hello
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.protocol.wire import address, pack, unpack

_ASK_AGAIN_SECONDS = 30.0


class NodeDirectory:
    """The node of each expected party.

    Parameters
    ----------
    pins : mapping
        For a party, the only node id that may claim its name, and it may claim no other. Ids are
        stable, and tied to a key, when the SuperLink authenticates nodes. If all are pinned, no
        other node is greeted.
    patience : float
        How long a party is searched for. Nodes that gave no name are asked a few times within it.
    timeout : float
        How long the answer to one greeting is waited for.

    Attributes
    ----------
    unanswered : dict
        The node of each greeting that is on its way, by the message's id.
    polling : dict
        For each node that has said who it is, whether it answers long work with ``PENDING``.
    duplicates : dict
        For a party, a second node that claimed its name. A SuperLink lists a killed node for
        another minute, so that is a restart unless the first node answers again.
    """

    def __init__(
        self,
        grid: Grid,
        parties: Iterable[str],
        pins: Mapping[str, int],
        patience: float,
        timeout: float,
    ) -> None:
        self._grid, self._parties, self._pins, self._timeout = grid, set(parties), pins, timeout
        self._interval = min(_ASK_AGAIN_SECONDS, patience / 10)
        self.nodes: dict[str, int] = {}
        self.names: dict[int, str] = {}
        self.unanswered: dict[str, int] = {}
        self.duplicates: dict[str, int] = {}
        self.polling: dict[int, bool] = {}
        self._asked_at: dict[int, float] = {}
        self._started_at: dict[int, str] = {}

    def forget(self, party: str, node: int) -> None:
        """Drop `node` as the party's node. A second node that claimed its name takes over."""
        if self.nodes.get(party) != node:
            return
        del self.nodes[party]
        self.unanswered = {id_: asked for id_, asked in self.unanswered.items() if asked != node}
        self._asked_at.pop(node, None)
        if party in self.duplicates:
            self._assign(party, self.duplicates.pop(party))

    def recall(self, party: str, node: int) -> None:
        """Take `node` as the party's node again, after a late reply from there."""
        self.nodes.setdefault(party, node)

    def greet_unknown(self) -> None:
        """Greet every node that is not known to be a party, and has no greeting on its way."""
        now = time.monotonic()
        self._abandon({n for n, at in self._asked_at.items() if now - at >= self._timeout})
        busy = {*self.nodes.values(), *self.duplicates.values(), *self.unanswered.values()}
        for node, started in self._online().items():
            is_due = node not in self._asked_at or now - self._asked_at[node] >= self._interval
            if node not in busy and is_due:
                self._started_at[node] = started
                self._greet(node)

    def restarted(self) -> set[int]:
        """Return the nodes that started anew, and so lost whatever they had been sent.

        An authenticated node keeps its id. If it is back between two polls, Flower reports nothing.
        """
        online = self._online()
        nodes = {node for node, at in self._started_at.items() if online.get(node, at) != at}
        self._started_at |= {node: online[node] for node in nodes}
        self._abandon(nodes)
        return nodes

    def read_greeting(self, reply: Message) -> None:
        """Take in the reply to a greeting."""
        node = self.unanswered.pop(reply.metadata.reply_to_message_id)
        party = None if reply.has_error() else self._claim(reply, node)
        if party != self.names.get(node):
            self._silent(node)
        if party is None:
            return
        if party not in self.nodes:
            self._assign(party, node)
        elif self.nodes[party] == node and party in self.duplicates:
            raise PartyError(
                f"Two nodes claim to be the party '{party}': {node} and {self.duplicates[party]}. "
                "Stop one, or pin the name to its node with 'pins'.",
                party,
                "duplicate",
            )
        elif self.nodes[party] != node and party not in self.duplicates:
            self.duplicates[party] = node
            self._greet(self.nodes[party])

    def _online(self) -> dict[int, str]:
        """Return when each node last started, leaving out those that no party can be on."""
        nodes = node_start_times(self._grid)
        if self._parties <= set(self._pins):
            return {node: at for node, at in nodes.items() if node in self._pins.values()}
        return nodes

    def _abandon(self, nodes: set[int]) -> None:
        """Stop waiting for these nodes' answers to a greeting."""
        silent = nodes.intersection(self.unanswered.values())
        self.unanswered = {id_: n for id_, n in self.unanswered.items() if n not in silent}
        for node in silent:
            self._silent(node)

    def _assign(self, party: str, node: int) -> None:
        self.nodes[party], self.names[node] = node, party

    def _greet(self, node: int) -> None:
        self._asked_at[node] = time.monotonic()
        message = address(pack(Hello()), Hello.message_type, node, self._timeout)
        if id_ := next(iter(self._grid.push_messages([message])), ""):
            self.unanswered[id_] = node
        else:
            self._silent(node)

    def _silent(self, node: int) -> None:
        if (party := self.names.get(node)) in self.duplicates:
            self.forget(party, node)

    def _claim(self, reply: Message, node: int) -> str | None:
        """Return the party that `node` says it is, if it may be that party."""
        try:
            greeting = unpack(Greeting, reply.content)
        except ProtocolVersionError as error:
            self._refuse_version(node, error)
            return None
        except ValueError:
            return None
        self.polling[node] = greeting.polls
        return greeting.party if self._may_claim(greeting.party, node) else None

    def _may_claim(self, party: str, node: int) -> bool:
        if party not in self._parties:
            return False
        if self._pins.get(party, node) != node:
            logger.warning("Refused node %d: '%s' is pinned to another node.", node, party)
            return False
        if party not in self._pins and node in self._pins.values():
            logger.warning("Refused node %d as '%s': it is pinned to another name.", node, party)
            return False
        return True

    def _refuse_version(self, node: int, error: ProtocolVersionError) -> None:
        try:
            party = str(parse_header(error.header).get("party"))
        except ValueError:
            return
        if self._may_claim(party, node):
            raise PartyError(
                f"The party '{party}' speaks {error}.",
                party,
                Refusal.PROTOCOL.name,
            )
