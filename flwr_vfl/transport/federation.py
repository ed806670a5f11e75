"""Exchanges with the parties: push, poll, and retry until each has answered or is given up."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from flwr.app import Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from flwr_vfl.errors import PartyError
from flwr_vfl.log import logger
from flwr_vfl.protocol.encoding import Encoding
from flwr_vfl.protocol.envelope import LOOKUP, POLL, compact, seal, verify
from flwr_vfl.protocol.messages import Request
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.protocol.wire import address, pack, size_of
from flwr_vfl.transport.discovery import NodeDirectory
from flwr_vfl.transport.polling import ReplyPoller
from flwr_vfl.transport.settings import Connection
from flwr_vfl.transport.tasks import Delivery, Outcome, Search, Task

UNREACHABLE = "unreachable"

_MAX_REFUSALS = 4
_LONGEST_PAUSE_SECONDS = 1.0
_PAUSE_PER_POLL = 3
_PAUSE_SLICE_SECONDS = 0.01
_MOST_SUPERSEDED = 64
_GRACE_SECONDS = 10.0
_USUAL_GREETING_SECONDS = 30.0
_UNCLAIMED = (
    "no node took its name within {:g} s. Check its SuperNode, the name in its party.toml, and "
    "any pin."
)
_FAILURES = {
    ErrorCode.NODE_UNAVAILABLE: "went offline",
    ErrorCode.MESSAGE_UNAVAILABLE: "did not finish an upload, which a proxy's size limit can cause",
}
# A node that is silent for this long, and for a message's way at this many bytes a second, is
# not merely slow if it polls.
_SILENCE_SECONDS, _SLOWEST_LINK = 120, 200_000
_REFUSALS = {int(refusal): refusal for refusal in Refusal}


class AbsentError(PartyError):
    """A party was given up, for the reason `why`."""

    def __init__(self, party: str, why: str, code: str = UNREACHABLE) -> None:
        super().__init__(f"Cannot go on without the party '{party}': {why}", party, code)
        self.why = why


class Federation:
    """The label holder's connection to its parties.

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
        self._directory = NodeDirectory(
            grid, parties, connection.pins, connection.patience, timeout
        )
        self._poller = ReplyPoller(grid)
        # The SuperLink keeps a reply until it is pulled, also one that is no longer needed.
        self._superseded: dict[str, int] = {}
        self._faults: dict[str, PartyError] = {}
        self.absent: dict[str, str] = {}
        self.exchanges = self.bytes = 0
        self._looked_at = self._busy_since = time.monotonic()

    @property
    def present(self) -> list[str]:
        """The parties that have not been given up."""
        return [party for party in self._parties if party not in self.absent]

    def gather(self) -> None:
        """Wait until every party has a node."""
        self.exchanges += 1
        self._complete([self.search(party) for party in self.present])

    def address(self, requests: Mapping[str, Request], encoding: Encoding) -> list[Message]:
        """Return a message for each party's request."""
        return [
            self._message(
                pack(request, encoding), request.message_type, self._directory.nodes[party]
            )
            for party, request in requests.items()
        ]

    def by_party(self, replies: Iterable[Message]) -> dict[str, Message]:
        """Return the replies that carry content, by the name of their sender."""
        names = self._directory.names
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
        names, self._busy_since = self._directory.names, time.monotonic()
        deliveries = [Delivery(names[m.metadata.dst_node_id], m) for m in messages]
        self.exchanges += bool(deliveries)
        return [reply for reply in self._complete(deliveries) if isinstance(reply, Message)]

    def polls(self, party: str) -> bool | None:
        """Return whether the party's node answers long work with ``PENDING``, if it has a node."""
        node = self._directory.nodes.get(party)
        return None if node is None else self._directory.polling[node]

    def search(self, party: str) -> Search:
        """Return a task for `step` that looks for the party's node."""
        self._busy_since = time.monotonic()
        return Search(party, self._busy_since)

    def delivery(self, party: str, request: Request) -> Delivery:
        """Return a task for `step` that delivers a request to a party that has been found."""
        self._busy_since, content = time.monotonic(), pack(request)
        content = compact(content) if request.message_type == LOOKUP else content
        # The party may just have lost its node, and `_push` then addresses the message anew.
        node = self._directory.nodes.get(party, 0)
        return Delivery(party, self._message(content, request.message_type, node))

    def step(
        self, tasks: Collection[Task], interrupted: Callable[[], bool] | None = None
    ) -> dict[Task, Outcome]:
        """Take each task on by one poll, and return the outcomes of those that ended.

        One party's failure is an outcome, and stops no other. The pause after an empty poll ends
        early once `interrupted` is true.
        """
        ended: dict[Task, Outcome] = {}
        for task in tasks:
            try:
                if isinstance(task, Delivery):
                    self._advance(task)
                elif self._is_found(task):
                    ended[task] = None
            except PartyError as error:
                ended[task] = error
        directory, searched = self._directory, {t.party for t in tasks if isinstance(t, Search)}
        if searched - (directory.nodes.keys() - directory.duplicates.keys()):
            self._directory.greet_unknown()
        deliveries = [task for task in tasks if isinstance(task, Delivery)]
        if tasks and not ended:
            for delivery, reply in self._poll(deliveries, interrupted):
                try:
                    if delivery not in ended and self._accept(delivery, reply):
                        ended[delivery] = reply
                except PartyError as error:
                    ended[delivery] = error
        # What a greeting showed to be wrong with a party ends its tasks, now or when it has some.
        ended |= {task: self._faults[task.party] for task in tasks if task.party in self._faults}
        for task in ended:
            self._faults.pop(task.party, None)
            if isinstance(task, Delivery):
                self._supersede(task)
        return ended

    def _complete(self, tasks: Sequence[Task]) -> list[Outcome]:
        """Take `tasks` to their end, but for parties that are given up. Raise the first failure."""
        ended: dict[Task, Outcome] = {}
        while waiting := [t for t in tasks if t not in ended and t.party not in self.absent]:
            for task, outcome in self.step(waiting).items():
                if isinstance(outcome, PartyError):
                    raise outcome
                ended[task] = outcome
        return list(ended.values())

    def _is_found(self, search: Search) -> bool:
        party, directory, now = search.party, self._directory, time.monotonic()
        if party in directory.nodes and party not in directory.duplicates:
            # A second node with this name may be a little slower than the first.
            search.found = min(search.found, now)
            grace = min(_GRACE_SECONDS, self._timeout)
            return not directory.unanswered or now - search.found >= grace
        if now - search.began > _USUAL_GREETING_SECONDS and not search.is_announced:
            search.is_announced = True
            logger.info("Waiting up to %g s for: %s", self._patience, party)
        is_late = now - search.began > self._patience and not self._greeting_due(search.began)
        if is_late and search.has_called and party not in directory.nodes:
            self._give_up(party, _UNCLAIMED.format(self._patience))
        search.has_called = True
        return False

    def _supersede(self, delivery: Delivery) -> None:
        self._superseded = dict([*(self._superseded | delivery.nodes).items()][-_MOST_SUPERSEDED:])

    def _advance(self, delivery: Delivery) -> None:
        party, now = delivery.party, time.monotonic()
        if delivery.id and now - delivery.sent_at > self._timeout and not delivery.pending:
            self._fail(delivery, f"did not answer within the timeout of {self._timeout:g} s")
        if delivery.id and now > delivery.silent_at and not self._poller.is_arriving(delivery.id):
            self._fail(delivery, "went silent, so its 'flwr-vfl serve' has probably died")
        if delivery.id:
            return
        if delivery.failing_since is not None and now - delivery.failing_since > self._patience:
            waited = f"no usable answer came in the next {self._patience:g} s"
            self._give_up(party, f"it {delivery.failure}, and {waited}.")
        elif party not in self._directory.nodes:
            self._directory.greet_unknown()
        else:
            self._push(delivery)

    def _push(self, delivery: Delivery) -> None:
        """Send the request, or if the party is at work on it, ask for the result."""
        party, message = delivery.party, delivery.message
        node = self._directory.nodes[party]
        if delivery.pending:
            message = self._message(seal({"request": delivery.pending}, {}), POLL, node)
        elif delivery.node or message.metadata.dst_node_id != node:
            message = self._message(message.content, message.metadata.message_type, node)
        self.bytes += (size := size_of(message.content))
        ids = list(self._grid.push_messages([message]))
        delivery.id, delivery.node, now = next(iter(ids), ""), node, time.monotonic()
        delivery.sent_at = delivery.sent_at if delivery.pending else now
        polls = self._directory.polling.get(node)
        delivery.silent_at = now + _SILENCE_SECONDS + size / _SLOWEST_LINK if polls else math.inf
        if delivery.id:
            delivery.nodes[delivery.id] = node
        elif not ids and node in self._grid.get_node_ids():
            # A deployment's grid returns no id at all only after an HTTP 413.
            raise PartyError(
                f"A message of {size / 1e6:,.1f} MB for the party '{party}' was refused as too "
                "large (HTTP 413). Raise the limit of the proxy in front of the SuperLink.",
                party,
                Refusal.TOO_LARGE.name,
            )
        else:
            self._fail(delivery, "has left the SuperLink")

    def _message(self, content: RecordDict, message_type: str, node: int) -> Message:
        return address(content, message_type, node, self._timeout + self._patience)

    def _poll(
        self, waiting: Collection[Delivery], interrupted: Callable[[], bool] | None
    ) -> list[tuple[Delivery, Message]]:
        """Take in any greetings, and return the other replies that came."""
        sent = {id_: delivery for delivery in waiting for id_ in delivery.nodes}
        ids = [*sent, *self._directory.unanswered, *self._superseded]
        asked_at = time.monotonic()
        replies, pulled = [], self._poller.pull(ids) if ids else []
        for reply in pulled:
            id_ = reply.metadata.reply_to_message_id
            self._superseded.pop(id_, None)
            if id_ in self._directory.unanswered:
                try:
                    self._directory.read_greeting(reply)
                except PartyError as error:
                    self._faults[error.party] = error
            elif id_ in sent:
                replies.append((sent.pop(id_), reply))
        if not pulled:
            self._notice_restarts(waiting)
            # A poll costs the SuperLink as much as a part of a message, which waits meanwhile.
            now = time.monotonic()
            pause = max(0.001 + (now - self._busy_since) / 20, _PAUSE_PER_POLL * (now - asked_at))
            pause = min(_LONGEST_PAUSE_SECONDS, pause)
            slices = math.ceil(pause / _PAUSE_SLICE_SECONDS) if interrupted else 1
            for _ in range(slices):
                if interrupted and interrupted():
                    break
                time.sleep(pause / slices)
        return replies

    def _notice_restarts(self, waiting: Collection[Delivery]) -> None:
        if time.monotonic() - self._looked_at < _GRACE_SECONDS:
            return
        restarted, self._looked_at = self._directory.restarted(), time.monotonic()
        for delivery in waiting:
            if delivery.id and delivery.node in restarted:
                self._fail(delivery, "was restarted")

    def _accept(self, delivery: Delivery, reply: Message) -> bool:
        party, id_ = delivery.party, reply.metadata.reply_to_message_id
        node, is_late = delivery.nodes.pop(id_), id_ != delivery.id
        if reply.has_content():
            self.bytes += size_of(reply.content)
            try:
                verify(reply.content)
            except ValueError as error:
                if not is_late:
                    self._fail(delivery, f"sent a damaged reply ({error})")
                return False
            self._directory.recall(party, node)
            return True
        if is_late:
            return False
        # The reason's text is the party's, and is never shown or stored.
        refusal = _REFUSALS.get(reply.error.code)
        pending, delivery.pending = delivery.pending or id_, ""
        if refusal is None:
            what = _FAILURES.get(reply.error.code, "failed")
            self._fail(delivery, f"{what} (Flower's error code {reply.error.code})")
        elif refusal is Refusal.PENDING:
            delivery.id, delivery.pending = "", pending
            if time.monotonic() - delivery.sent_at <= self._timeout:
                delivery.failing_since = None
            elif delivery.failing_since is None:
                delivery.failing_since = time.monotonic()
                delivery.failure = f"was still at work after the timeout of {self._timeout:g} s"
        elif refusal.retryable and delivery.refusals < _MAX_REFUSALS:
            delivery.refusals += 1
            delivery.id = ""
        elif refusal.retryable:
            self._give_up(party, refusal.sentence, refusal.name)
        else:
            raise PartyError(
                f"The party '{party}' refused: {refusal.sentence}", party, refusal.name
            )
        return False

    def _fail(self, delivery: Delivery, what: str) -> None:
        if delivery.failing_since is None:
            logger.warning("The party '%s' %s. Looking for it again.", delivery.party, what)
            delivery.failing_since, delivery.failure = time.monotonic(), what
        delivery.id = delivery.pending = ""
        self._directory.forget(delivery.party, delivery.node)

    def _greeting_due(self, began: float) -> bool:
        """Whether a node may still be starting the process that answers its first greeting."""
        return bool(self._directory.unanswered) and time.monotonic() - began < min(
            self._timeout, self._patience + _GRACE_SECONDS
        )

    def _give_up(self, party: str, why: str, code: str = UNREACHABLE) -> None:
        if not self._tolerant or self.present == [party]:
            raise AbsentError(party, why, code)
        logger.warning("Going on without the party '%s': %s", party, why)
        self.absent[party] = why
