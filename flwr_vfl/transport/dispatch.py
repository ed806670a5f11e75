"""Let many threads ask the parties at once, with one exchange at a time under way for each party.

A SuperNode takes one message at a time. So whatever is asked of a party while it is busy goes to
it together, in the next exchange, and a slow party holds up no other.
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
from flwr_vfl.transport.rows import Ids, PartyRows

# It yields each request to send, is sent the reply, and returns the rows of the ids.
Conversation = Generator[Request, Message, PartyRows]

_TURN_SECONDS = 0.01


@dataclass
class _Question:
    ids: Ids
    answer: Future[PartyRows] = field(default_factory=Future)


@dataclass
class _Turn:
    """The questions that one conversation answers. It has none while its party is searched for."""

    questions: list[_Question]
    conversation: Conversation | None = None
    positions: list[np.ndarray] = field(default_factory=list)


class Dispatcher:
    """Shares a `Federation` between threads.

    Parameters
    ----------
    converse : callable
        Given a party, what its node offers and some sorted ids, begins a conversation.
    """

    def __init__(
        self, federation: Federation, converse: Callable[[str, set[str], Ids], Conversation]
    ) -> None:
        self._federation, self._converse = federation, converse
        self._queued: dict[str, list[_Question]] = {}
        self._turns: dict[str, _Turn] = {}
        self._has_thread = False
        # The first guards the two attributes above it. The second is held while the grid is used.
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
        with self._queueing:
            for party, question in questions.items():
                self._queued[party] = [*_open(self._queued.get(party, [])), question]
            if questions and end is not None and not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._work, daemon=True).start()
        try:
            while parties and (done := self._wait(set(parties), end)):
                for answer in [answer for answer in parties if answer in done]:
                    error = answer.exception()
                    outcome = error if isinstance(error, PartyError) else answer.result()
                    yield parties.pop(answer), outcome
        finally:
            for answer in parties:
                answer.cancel()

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
                wait(answers, _TURN_SECONDS, FIRST_COMPLETED)
        return done

    def _work(self) -> None:
        while True:
            # `_step` has passed any failure on to those who wait.
            with self._stepping, contextlib.suppress(BaseException):
                self._step()
            with self._queueing:
                if not self._turns and not self._queued:
                    self._has_thread = False
                    return

    def _step(self) -> None:
        try:
            with self._queueing:
                for party in self._idle():
                    self._turns[party] = _Turn(self._queued.pop(party))
                begun = [party for party in self._turns if party not in self._federation.waiting]
            for party in begun:
                self._begin(party)
            for party, outcome in self._federation.step(self._has_news):
                self._continue(party, outcome)
        except BaseException as error:
            # The grid failed, or the user interrupted: nothing under way can be relied on.
            self._federation.waiting.clear()
            for party in list(self._turns):
                self._finish(party, error)
            raise

    def _idle(self) -> list[str]:
        return [party for party in self._queued if party not in self._turns]

    def _has_news(self) -> bool:
        with self._queueing:
            return bool(self._idle())

    def _begin(self, party: str) -> None:
        turn = self._turns[party]
        if (features := self._federation.features(party)) is None:
            self._federation.search(party)
            return
        with self._queueing:
            turn.questions = _open([*turn.questions, *self._queued.pop(party, [])])
        if not turn.questions:
            del self._turns[party]
            return
        ids, *more = (question.ids for question in turn.questions)
        if more:
            ends = np.cumsum([len(question.ids) for question in turn.questions])[:-1]
            ids, positions = np.unique(np.concatenate([ids, *more]), return_inverse=True)
            turn.positions = np.split(positions, ends)
        turn.conversation = self._converse(party, features, ids)
        self._continue(party, None)

    def _continue(self, party: str, outcome: Message | PartyError | None) -> None:
        """Give a party's turn its reply or failure, or with None let it start."""
        conversation = self._turns[party].conversation
        if conversation is None:
            return self._begin(party) if outcome is None else self._finish(party, outcome)
        try:
            if isinstance(outcome, PartyError):
                request = conversation.throw(outcome)
            else:
                request = next(conversation) if outcome is None else conversation.send(outcome)
            self._federation.send(party, request)
        except StopIteration as end:
            self._finish(party, end.value)
        except PartyError as error:
            self._finish(party, error)
        return None

    def _finish(self, party: str, outcome: object) -> None:
        turn = self._turns.pop(party)
        for number, question in enumerate(turn.questions):
            # Its caller may have left at its deadline.
            with contextlib.suppress(InvalidStateError):
                if isinstance(outcome, PartyRows):
                    rows = outcome.take(turn.positions[number]) if turn.positions else outcome
                    question.answer.set_result(rows)
                elif isinstance(outcome, BaseException):
                    question.answer.set_exception(outcome)


def _open(questions: list[_Question]) -> list[_Question]:
    return [question for question in questions if not question.answer.cancelled()]
