"""Let many threads ask the parties at once, in shared exchanges.

A SuperNode takes one message at a time. So whatever is asked of a party while it is busy goes to
it together, in its next exchange, and a slow party holds up no other.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from dataclasses import dataclass, field

import numpy as np
from flwr.app import Message

from flwr_vfl.errors import PartyError
from flwr_vfl.protocol.messages import Request
from flwr_vfl.transport.federation import Federation
from flwr_vfl.transport.liveness import Liveness
from flwr_vfl.transport.rows import Ids, PartyRows
from flwr_vfl.transport.tasks import Outcome, Task

# It yields each request to send, is sent the reply, and returns the rows of the ids.
Conversation = Generator[Request, Message, PartyRows]

_WAIT_SECONDS = 0.01
# A SuperNode that finds no message waiting sleeps for three seconds, which is most of an exchange
# with `flwr-vfl serve`. A call that waited for the exchange before its own would sit through two
# such sleeps, so exchanges overlap. They are few and spaced, because a node answers one at a time,
# and the SuperLink is polled for each: on a busy machine a longer queue only adds to the wait.
_BATCHES_WITH_SERVE, _SPACING_SECONDS = 2, 2.0


@dataclass
class _Question:
    ids: Ids
    answer: Future[PartyRows] = field(default_factory=Future)


@dataclass(eq=False)
class _Batch:
    """The questions that one conversation answers. It has none while its party is searched for."""

    party: str
    questions: list[_Question]
    conversation: Conversation | None = None
    positions: list[np.ndarray] = field(default_factory=list)
    task: Task | None = None
    began: float = field(default_factory=time.monotonic)


class Dispatcher:
    """Shares a `Federation` between threads.

    Parameters
    ----------
    converse : callable
        Given a party, some sorted ids and the size of the smallest call among them, begins a
        conversation.

    Attributes
    ----------
    liveness : dict
        By party, what its exchanges have shown.
    """

    def __init__(
        self, federation: Federation, converse: Callable[[str, Ids, int], Conversation]
    ) -> None:
        self._federation, self._converse = federation, converse
        self.liveness = {party: Liveness() for party in federation.present}
        self._queued: dict[str, list[_Question]] = {}
        self._batches: list[_Batch] = []
        self._has_thread = False
        # The first guards `_queued` and `_has_thread`. The second guards the rest.
        self._queueing, self._stepping = threading.Lock(), threading.Lock()

    def ask(
        self, wanted: Mapping[str, Ids], deadline: float | None
    ) -> Generator[tuple[str, PartyRows | PartyError], None, None]:
        """Yield each party's rows for its sorted ids, or its failure, as they come.

        Parameters
        ----------
        deadline : float, optional
            Seconds after which to stop. The exchanges then go on in a background thread, which
            ends when they do. Without a deadline, the callers' own threads do the work.
        """
        questions = {party: _Question(ids) for party, ids in wanted.items()}
        parties = {question.answer: party for party, question in questions.items()}
        end = None if deadline is None else time.monotonic() + deadline
        self._queue(questions, in_background=end is not None)
        try:
            while parties and (done := self._wait(set(parties), end)):
                for answer in [answer for answer in parties if answer in done]:
                    error = answer.exception()
                    outcome = error if isinstance(error, PartyError) else answer.result()
                    yield parties.pop(answer), outcome
        finally:
            for answer in parties:
                answer.cancel()

    def probe(self, party: str) -> Future[PartyRows] | None:
        """Ask a party about no id, in the background, unless it is being asked anyway."""
        if self.is_asking(party):
            return None
        self._queue({party: (question := _Question(np.array([], dtype=object)))}, True)
        return question.answer

    def is_asking(self, party: str) -> bool:
        """Tell whether an exchange with the party is under way or about to begin."""
        return party in self._queued or any(batch.party == party for batch in [*self._batches])

    def _queue(self, questions: Mapping[str, _Question], in_background: bool) -> None:
        with self._queueing:
            for party, question in questions.items():
                self._queued[party] = [*_open(self._queued.get(party, [])), question]
                self.liveness[party].note_question()
            if questions and in_background and not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._work, daemon=True).start()

    def _wait(self, answers: set[Future[PartyRows]], end: float | None) -> set[Future[PartyRows]]:
        if end is not None:
            return wait(answers, max(0, end - time.monotonic()), FIRST_COMPLETED).done
        while not (done := {answer for answer in answers if answer.done()}):
            if self._stepping.acquire(blocking=False):
                try:
                    self._step()
                finally:
                    self._stepping.release()
            else:
                wait(answers, _WAIT_SECONDS, FIRST_COMPLETED)
        return done

    def _work(self) -> None:
        while True:
            # `_step` has passed any failure on to those who wait.
            with self._stepping, contextlib.suppress(BaseException):
                self._step()
            with self._queueing:
                if not self._batches and not self._queued:
                    self._has_thread = False
                    return

    def _step(self) -> None:
        try:
            for party in self._ready():
                self._batches.append(batch := _Batch(party, []))
                self._begin(batch)
            batches = {batch.task: batch for batch in self._batches if batch.task is not None}
            for task, outcome in self._federation.step(
                batches, lambda: bool(self._ready())
            ).items():
                self._continue(batches[task], outcome)
        except BaseException as error:
            # The grid failed, or the user interrupted: nothing under way can be relied on.
            for batch in list(self._batches):
                self._finish(batch, error)
            raise

    def _ready(self) -> list[str]:
        """Return the parties that have questions waiting, and room for another batch."""

        def has_room(party: str) -> bool:
            if not (batches := [batch for batch in self._batches if batch.party == party]):
                return True
            return bool(
                self._federation.polls(party)
                and not self.liveness[party].failure
                and all(batch.conversation for batch in batches)
                and len(batches) < _BATCHES_WITH_SERVE
                and time.monotonic() - batches[-1].began >= _SPACING_SECONDS
            )

        with self._queueing:
            return list(filter(has_room, self._queued))

    def _begin(self, batch: _Batch) -> None:
        with self._queueing:
            batch.questions = _open([*batch.questions, *self._queued.pop(batch.party, [])])
        if self._federation.polls(batch.party) is None:
            batch.task = self._federation.search(batch.party)
        else:
            # If the callers have left, the party is still asked, to learn whether it answers.
            batch.questions = batch.questions or [_Question(np.array([], dtype=object))]
            ids, *more = (question.ids for question in batch.questions)
            if more:
                ends = np.cumsum([len(question.ids) for question in batch.questions])[:-1]
                ids, positions = np.unique(np.concatenate([ids, *more]), return_inverse=True)
                batch.positions = np.split(positions, ends)
            sizes = [len(question.ids) for question in batch.questions if len(question.ids)]
            batch.conversation = self._converse(batch.party, ids, min(sizes, default=0))
            self._continue(batch, None)

    def _continue(self, batch: _Batch, outcome: Outcome) -> None:
        """Give a batch its reply or failure, or with None let it start."""
        if (conversation := batch.conversation) is None:
            return self._begin(batch) if outcome is None else self._finish(batch, outcome)
        try:
            if isinstance(outcome, PartyError):
                request = conversation.throw(outcome)
            else:
                request = next(conversation) if outcome is None else conversation.send(outcome)
            batch.task = self._federation.delivery(batch.party, request)
        except StopIteration as end:
            self._finish(batch, end.value)
        except PartyError as error:
            self._finish(batch, error)
        return None

    def _finish(self, batch: _Batch, outcome: object) -> None:
        self._batches.remove(batch)
        error = outcome if isinstance(outcome, BaseException) else None
        with self._queueing:
            self.liveness[batch.party].note_outcome(error, self.is_asking(batch.party))
        for number, question in enumerate(batch.questions):
            # Its caller may have left at its deadline.
            with contextlib.suppress(InvalidStateError):
                if isinstance(outcome, PartyRows):
                    rows = outcome.take(batch.positions[number]) if batch.positions else outcome
                    question.answer.set_result(rows)
                elif isinstance(outcome, BaseException):
                    question.answer.set_exception(outcome)


def _open(questions: list[_Question]) -> list[_Question]:
    return [question for question in questions if not question.answer.cancelled()]
