"""One party: decide whether it answers a request, and hand the request to the part that does."""

from flwr_vfl.clients.dataset import Dataset
from flwr_vfl.clients.lookups import Lookups
from flwr_vfl.clients.matches import Matcher
from flwr_vfl.clients.sequencing import RequestSequencer
from flwr_vfl.clients.settings import Party
from flwr_vfl.clients.store import Store
from flwr_vfl.protocol import messages
from flwr_vfl.protocol.encoding import Encoding
from flwr_vfl.protocol.messages import (
    Finish,
    Lookup,
    Match,
    Payload,
    Start,
    Step,
)
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.schedules import SCHEDULES


class PartyNode:
    """One party's settings, data and store.

    Parameters
    ----------
    resident : bool
        Whether this object answers all of the party's requests, as in the in-process runtime.
        Otherwise everything that the next request needs goes to the store.
    """

    def __init__(self, name: str, party: Party, store: Store, *, resident: bool = False) -> None:
        self.name, self.party, self.store = name, party, store
        self._matcher = Matcher(name, party, store)
        self._sequencer = RequestSequencer(party, store, self._matcher, resident)
        self._lookups = Lookups(party, store, self._matcher)

    def answer(self, request: messages.Request, run: int = 0) -> tuple[Payload, Encoding]:
        """Return the reply to `request` and its encoding, or raise `RefusedError`.

        Parameters
        ----------
        run : int
            Flower's id of the run that asks, by which its queries are added up.
        """
        if isinstance(request, messages.ModelRequest) and request.party != self.name:
            raise RefusedError(Refusal.OTHER_MODEL, "The request is meant for another party.")
        match request:
            case Match():
                self._allow("train")
                return self._matcher.answer(request, run), "lossless"
            case Lookup():
                self._allow("predict")
                return self._lookups.answer(request, run), "lossless"
            case Start() | Step() | Finish():
                self._allow("train")
                if isinstance(request, Start) and self.party.levels != "off":
                    self._allow_with_levels(request)
                return self._sequencer.answer(request)
        return messages.Greeting(party=self.name), "lossless"

    def dataset(self, name: str) -> Dataset:
        """Return one of the party's data sets."""
        return self._matcher.dataset(name)

    def _allow(self, purpose: str) -> None:
        if self.party.allow not in ("both", purpose):
            detail = f"A run asked to {purpose}, and 'allow' is '{self.party.allow}'."
            raise RefusedError(Refusal.NOT_ALLOWED, detail, key="allow")

    def _allow_with_levels(self, request: Start) -> None:
        """Refuse a training that would need more versions than may leave, before it costs any."""
        if not SCHEDULES[request.schedule].sends_scores:
            raise RefusedError(
                Refusal.NEEDS_LEVELS_OFF,
                f"The {request.schedule} schedule takes a new version of every row in every round, "
                "which 'levels' forbids. Use the one-shot schedule, or set levels = \"off\" to "
                "release real numbers.",
                key="levels",
            )
        self.store.check_this_month(request.model, self.party.max_versions_per_month)
