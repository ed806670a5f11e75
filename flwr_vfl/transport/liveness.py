"""What is known of whether each party answers."""

import math
import time
from dataclasses import dataclass

from flwr_vfl.errors import PartyError
from flwr_vfl.transport.federation import UNREACHABLE, AbsentError

_FRESH_SECONDS = 2.0
# Each refusal is a line in the party's log, and may have cost it a reading of its file.
_AFTER_REFUSAL_SECONDS = 30.0


@dataclass
class Liveness:
    """One party's record. The times are those of ``time.monotonic``.

    Attributes
    ----------
    waiting_since : float
        Since when it has owed an answer without giving any, or infinity.
    ended_at : float
        When the last exchange with it ended, well or badly.
    failure : str or None
        Why that exchange failed. It quotes no row.
    """

    waiting_since: float = math.inf
    ended_at: float = -math.inf
    failure: str | None = "it has not answered yet."

    def note_question(self) -> None:
        """Record that the party owes an answer."""
        self.waiting_since = min(self.waiting_since, time.monotonic())

    def note_outcome(self, error: BaseException | None, owes_more: bool) -> None:
        """Record the end of an exchange."""
        self.ended_at = time.monotonic()
        self.failure = None if error is None else cause_of(error)
        if isinstance(error, PartyError) and error.code == UNREACHABLE:
            self.waiting_since = -math.inf
        else:
            self.waiting_since = self.ended_at if owes_more else math.inf

    def is_due(self, only_failed: bool) -> bool:
        """Tell whether it is time to ask the party again without a call."""
        if only_failed and not self.failure:
            return False
        has_refused = only_failed and self.waiting_since == math.inf
        pause = _AFTER_REFUSAL_SECONDS if has_refused else _FRESH_SECONDS
        return time.monotonic() - self.ended_at > pause

    def silence(self, deadline: float) -> str | None:
        """Return why it is not worth waiting `deadline` seconds for the party, if so."""
        if time.monotonic() - self.waiting_since < deadline:
            return None
        is_given_up = self.waiting_since == -math.inf
        return self.failure if is_given_up else missed(deadline)


def missed(deadline: float) -> str:
    """Return the cause for a party that was too slow."""
    return f"it did not answer within the deadline of {deadline:g} s."


def cause_of(error: BaseException) -> str:
    """Return why an exchange failed, as a clause about its party."""
    if isinstance(error, AbsentError):
        return error.why
    if isinstance(error, PartyError):
        return str(error).replace(f"The party '{error.party}' ", "it ", 1)
    return f"the connection to the SuperLink failed ({type(error).__name__})."
