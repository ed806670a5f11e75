"""Find which node is which party. Node ids change on restart, so parties go by name."""

import time
from collections.abc import Iterable, Mapping

from flwr.app import Message
from flwr.serverapp import Grid

from flwr_vfl.errors import PartyError
from flwr_vfl.protocol.messages import Greeting, Hello
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.protocol.wire import ProtocolVersionError, address, pack, parse_header, unpack
from flwr_vfl.strategies import logger

_ASK_AGAIN_SECONDS = 30.0


class Roster:
    """The node of each expected party.

    Parameters
    ----------
    pins : mapping
        For a party, the only node id that may claim its name. Ids are stable, and tied to a key,
        when the SuperLink authenticates nodes.
    patience : float
        How long a party is searched for. Nodes that gave no name are asked a few times within it.
    """

    def __init__(
        self, grid: Grid, parties: Iterable[str], pins: Mapping[str, int], patience: float
    ) -> None:
        self._grid, self._parties, self._pins = grid, set(parties), pins
        self._interval = min(_ASK_AGAIN_SECONDS, patience / 10)
        self.nodes: dict[str, int] = {}
        self.names: dict[int, str] = {}
        self.unanswered: dict[str, int] = {}
        self._asked_at: dict[int, float] = {}

    def forget(self, party: str) -> None:
        """Stop believing that the party is where it was."""
        self._asked_at.pop(self.nodes.pop(party, 0), None)

    def call(self, timeout: float) -> None:
        """Greet every node that is not known to be a party, and has no greeting on its way."""
        now = time.monotonic()
        self.unanswered = {
            id_: node
            for id_, node in self.unanswered.items()
            if now - self._asked_at.get(node, -timeout) < timeout
        }
        busy = {*self.nodes.values(), *self.unanswered.values()}
        for node in self._grid.get_node_ids():
            if node in busy or now - self._asked_at.get(node, -self._interval) < self._interval:
                continue
            self._asked_at[node] = now
            for id_ in self._grid.push_messages([address(pack(Hello()), Hello.message_type, node)]):
                if id_:
                    self.unanswered[id_] = node

    def hear(self, reply: Message) -> None:
        """Take in the reply to a greeting."""
        node = self.unanswered.pop(reply.metadata.reply_to_message_id)
        if reply.has_error():
            return
        try:
            party = unpack(Greeting, reply.content).party
        except ProtocolVersionError as error:
            self._refuse_version(node, error)
            return
        except ValueError:
            return
        if not self._may_claim(party, node):
            return
        if self.nodes.setdefault(party, node) != node:
            raise PartyError(
                f"Two nodes claim to be the party '{party}': {self.nodes[party]} and {node}. Stop "
                "one, or pin the name to its node with 'pins'.",
                party,
                "duplicate",
            )
        self.names[node] = party

    def _may_claim(self, party: str, node: int) -> bool:
        if party in self._parties and self._pins.get(party, node) != node:
            logger.warning("Refused node %d: '%s' is pinned to another node.", node, party)
            return False
        return party in self._parties

    def _refuse_version(self, node: int, error: ProtocolVersionError) -> None:
        try:
            party = str(parse_header(error.header).get("party"))
        except ValueError:
            return
        if self._may_claim(party, node):
            raise PartyError(
                f"The party '{party}' speaks {error}. Run the same flwr_vfl on both sides.",
                party,
                Refusal.PROTOCOL.name,
            )
