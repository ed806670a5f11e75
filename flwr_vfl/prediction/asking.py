"""Ask a model's parties for rows within a deadline, and know which of them are down."""

import contextlib
import math
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import wait

import numpy as np

from flwr_vfl.prediction.settings import PredictionSettings
from flwr_vfl.transport.dispatch import Dispatcher
from flwr_vfl.transport.federation import AbsentError
from flwr_vfl.transport.liveness import cause_of, missed
from flwr_vfl.transport.rows import Ids, PartyRows


class Asker:
    """Turns a dispatcher's outcomes into answers and causes of failure, which quote no row."""

    def __init__(self, dispatcher: Dispatcher, options: PredictionSettings) -> None:
        self._dispatcher, self._liveness, self._options = dispatcher, dispatcher.liveness, options

    def ask(
        self, wanted: Mapping[str, Ids], deadline: float | None
    ) -> tuple[dict[str, PartyRows], dict[str, str]]:
        """Return the parties' answers, and for each of the others why it gave none.

        Without a deadline, a refusal is raised at once, unless its party is optional.
        """
        answers: dict[str, PartyRows] = {}
        failures: dict[str, str] = {}
        with contextlib.closing(self._dispatcher.ask(wanted, deadline)) as outcomes:
            for party, outcome in outcomes:
                if isinstance(outcome, PartyRows):
                    answers[party] = outcome
                    continue
                failures[party] = cause_of(outcome)
                may_go_on = isinstance(outcome, AbsentError) and self._options.continue_without
                if not (deadline or may_go_on or party in self._options.optional):
                    raise outcome
        for party in wanted.keys() - answers.keys() - failures.keys():
            failures[party] = missed(deadline or 0)
        return answers, failures

    def prepare(self) -> None:
        """Find the parties and get their tables, however long that takes."""
        self.ask(dict.fromkeys(self._liveness, np.array([], dtype=object)), None)

    def probe(self, *, only_failed: bool = False, seconds: float = 0) -> None:
        """Ask the parties that were not just heard from about no id, and wait up to `seconds`."""
        due = [party for party, one in self._liveness.items() if one.is_due(only_failed)]
        asked = [self._dispatcher.probe(party) for party in due]
        wait([answer for answer in asked if answer], seconds)

    def known_down(self, parties: Iterable[str], deadline: float) -> dict[str, str]:
        """Return why, for each party that has been silent for `deadline` already, and probe it."""
        down = {}
        for party in parties:
            liveness = self._liveness[party]
            is_stale = time.monotonic() - liveness.ended_at > deadline
            if is_stale and not self._dispatcher.is_asking(party):
                liveness.waiting_since = math.inf
            if cause := liveness.silence(deadline):
                down[party] = cause
                self._dispatcher.probe(party)
        return down

    def failing(self) -> dict[str, str]:
        """Return why, for each party whose answer is overdue or whose last exchange failed."""
        deadline = self._options.deadline or math.inf
        causes = {p: one.silence(deadline) or one.failure for p, one in self._liveness.items()}
        return {party: cause for party, cause in causes.items() if cause}

    def unheard(self) -> set[str]:
        """Return the parties whose first exchange has not ended."""
        return {party for party, one in self._liveness.items() if one.ended_at == -math.inf}

    def refusing(self) -> dict[str, str]:
        """Return why, for each party that is there but would not answer, unless it is optional."""
        there = {p for p, one in self._liveness.items() if one.waiting_since > -math.inf}
        there -= {*self.unheard(), *self._options.optional}
        return {party: why for party, why in self.failing().items() if party in there}
