"""Exchanges with the parties: push, poll, and retry until each has answered or is given up."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from flwr.app import Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from flwr_vfl.errors import PartyError
from flwr_vfl.protocol.encoding import Encoding
from flwr_vfl.protocol.envelope import verify
from flwr_vfl.protocol.messages import Request
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.protocol.wire import address, pack, size_of
from flwr_vfl.strategies import logger
from flwr_vfl.strategies.roster import Roster
from flwr_vfl.strategies.settings import Connection

UNREACHABLE = "unreachable"

_MAX_REFUSALS = 4
_LONGEST_PAUSE_SECONDS = 1.0
_GRACE_SECONDS = 10.0
_USUAL_GREETING_SECONDS = 30.0
_UNCLAIMED = (
    "no node took its name within {:g} s. Check its SuperNode, the name in its party.toml, and "
    "any pin."
)
_REFUSALS = {int(refusal): refusal for refusal in Refusal}


@dataclass
class _Delivery:
    """One party's message, until it is answered."""

    message: Message
    id: str = ""
    node: int = 0
    sent_at: float = 0.0
    failing_since: float | None = None
    failure: str = ""
    refusals: int = 0


class Federation:
    """The label holder's line to its parties.

    Parameters
    ----------
    timeout : float
        Seconds to wait for one reply before sending the request again.

    Attributes
    ----------
    absent : dict
        For each party that was given up, why.
    """

    def __init__(
        self, grid: Grid, parties: Sequence[str], connection: Connection, timeout: float
    ) -> None:
        self._grid, self._parties, self._timeout = grid, list(parties), timeout
        self._patience, self._tolerant = connection.patience, connection.continue_without
        self._roster = Roster(grid, parties, connection.pins, connection.patience, timeout)
        self.absent: dict[str, str] = {}
        self.exchanges = self.bytes = 0
        self._looked_at = time.monotonic()

    @property
    def present(self) -> list[str]:
        """The parties that have not been given up."""
        return [party for party in self._parties if party not in self.absent]

    def gather(self) -> None:
        """Wait until every party has a node."""
        roster, began, told = self._roster, time.monotonic(), False
        self.exchanges += 1
        while missing := [party for party in self.present if party not in roster.nodes]:
            if not told and (told := time.monotonic() - began > _USUAL_GREETING_SECONDS):
                logger.info("Waiting up to %g s for: %s", self._patience, ", ".join(missing))
            roster.call()
            self._poll({}, began)
            if time.monotonic() - began > self._patience and not self._greeting_due(began):
                for party in (party for party in missing if party not in roster.nodes):
                    self._give_up(party, _UNCLAIMED.format(self._patience))
        # A second node with one of the names may be a little slower than the first.
        found = time.monotonic()
        while roster.unanswered and time.monotonic() - found < min(_GRACE_SECONDS, self._timeout):
            self._poll({}, found)
        while roster.rivals:
            roster.call()
            self._poll({}, found)

    def address(self, requests: Mapping[str, Request], encoding: Encoding) -> list[Message]:
        """Return a message for each party's request."""
        return [
            address(pack(request, encoding), request.message_type, self._roster.nodes[party])
            for party, request in requests.items()
        ]

    def by_party(self, replies: Iterable[Message]) -> dict[str, Message]:
        """Return the replies that carry content, by the name of their sender."""
        names = self._roster.names
        known = (r for r in replies if r.has_content() and r.metadata.src_node_id in names)
        return {names[reply.metadata.src_node_id]: reply for reply in known}

    def exchange(self, requests: Mapping[str, Request]) -> dict[str, Message]:
        """Send each party its request, and return the replies by party."""
        return self.by_party(self.deliver(self.address(requests, "lossless")))

    def deliver(self, messages: Iterable[Message]) -> list[Message]:
        """Return one undamaged reply per message, but for parties that are given up.

        Flower's ``send_and_receive`` sleeps three seconds between polls and drops late replies
        silently, so this polls for itself.
        """
        waiting = {self._roster.names[m.metadata.dst_node_id]: _Delivery(m) for m in messages}
        self.exchanges += bool(waiting)
        replies: list[Message] = []
        began = time.monotonic()
        while waiting:
            for party, delivery in list(waiting.items()):
                self._advance(party, delivery)
            for party, reply in self._poll(waiting, began):
                if self._accept(party, waiting[party], reply):
                    replies.append(reply)
                    del waiting[party]
            waiting = {party: d for party, d in waiting.items() if party not in self.absent}
        return replies

    def _advance(self, party: str, delivery: _Delivery) -> None:
        now = time.monotonic()
        if delivery.id and now - delivery.sent_at > self._timeout:
            self._fail(party, delivery, f"did not answer within the timeout of {self._timeout:g} s")
        if delivery.id:
            return
        if delivery.failing_since is not None and now - delivery.failing_since > self._patience:
            waited = f"no usable answer came in the next {self._patience:g} s"
            self._give_up(party, f"it {delivery.failure}, and {waited}.")
        elif party not in self._roster.nodes:
            self._roster.call()
        else:
            message, node = delivery.message, self._roster.nodes[party]
            if delivery.node or message.metadata.dst_node_id != node:
                message = address(message.content, message.metadata.message_type, node)
            self.bytes += size_of(message.content)
            delivery.id = next(iter(self._grid.push_messages([message])), "")
            delivery.node, delivery.sent_at = node, time.monotonic()
            if not delivery.id:
                self._fail(party, delivery, "has left the SuperLink")

    def _poll(self, waiting: Mapping[str, _Delivery], began: float) -> list[tuple[str, Message]]:
        parties = {delivery.id: party for party, delivery in waiting.items() if delivery.id}
        ids = [*parties, *self._roster.unanswered]
        replies, pulled = [], list(self._grid.pull_messages(ids)) if ids else []
        for reply in pulled:
            id_ = reply.metadata.reply_to_message_id
            if id_ in self._roster.unanswered:
                self._roster.hear(reply)
            elif id_ in parties:
                replies.append((parties.pop(id_), reply))
        if not pulled:
            self._notice_restarts(waiting)
            time.sleep(min(_LONGEST_PAUSE_SECONDS, 0.001 + (time.monotonic() - began) / 20))
        return replies

    def _notice_restarts(self, waiting: Mapping[str, _Delivery]) -> None:
        if time.monotonic() - self._looked_at < _GRACE_SECONDS:
            return
        restarted, self._looked_at = self._roster.restarted(), time.monotonic()
        for party, delivery in waiting.items():
            if delivery.id and delivery.node in restarted:
                self._fail(party, delivery, "was restarted")

    def _accept(self, party: str, delivery: _Delivery, reply: Message) -> bool:
        if reply.has_content():
            self.bytes += size_of(reply.content)
            try:
                verify(reply.content)
            except ValueError as error:
                self._fail(party, delivery, f"sent a damaged reply ({error})")
                return False
            return True
        # The reason's text is the party's, and is never shown or stored.
        refusal = _REFUSALS.get(reply.error.code)
        if refusal is None:
            code = reply.error.code
            what = "went offline" if code == ErrorCode.NODE_UNAVAILABLE else "failed"
            self._fail(party, delivery, f"{what} (Flower's error code {code})")
        elif refusal.may_pass and delivery.refusals < _MAX_REFUSALS:
            delivery.refusals += 1
            delivery.id = ""
        elif refusal.may_pass:
            self._give_up(party, refusal.sentence, refusal.name)
        else:
            raise PartyError(
                f"The party '{party}' refused: {refusal.sentence}", party, refusal.name
            )
        return False

    def _fail(self, party: str, delivery: _Delivery, what: str) -> None:
        if delivery.failing_since is None:
            logger.warning("The party '%s' %s. Looking for it again.", party, what)
            delivery.failing_since, delivery.failure = time.monotonic(), what
        delivery.id = ""
        self._roster.forget(party, delivery.node)

    def _greeting_due(self, began: float) -> bool:
        """Whether a node may still be starting the process that answers its first greeting."""
        return bool(self._roster.unanswered) and time.monotonic() - began < min(
            self._timeout, self._patience + _GRACE_SECONDS
        )

    def _give_up(self, party: str, why: str, code: str = UNREACHABLE) -> None:
        if not self._tolerant or self.present == [party]:
            raise PartyError(f"Cannot go on without the party '{party}': {why}", party, code)
        logger.warning("Going on without the party '%s': %s", party, why)
        self.absent[party] = why
