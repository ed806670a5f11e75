"""Keep the endpoint on the model that its store has in use."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from flwr_vfl.errors import VflError
from flwr_vfl.log import logger
from flwr_vfl.prediction.failures import NeededError
from flwr_vfl.prediction.predictor import GridPredictor
from flwr_vfl.store.layout import HolderStore
from flwr_vfl.store.promotions import file_stamp

_PAUSE_SECONDS = 0.25
_RETRY_SECONDS = 2.0


class Follower:
    """Loads again when the store changes, and switches once the parties have prepared.

    A request keeps the predictor that it began with, so a switch loses none.

    Parameters
    ----------
    load : callable
        Returns a predictor for the model that should be served now.

    Attributes
    ----------
    current : GridPredictor
        The one to answer with.
    problem : str
        Why the model that should be served is not yet, or empty.
    """

    def __init__(self, load: Callable[[], GridPredictor]) -> None:
        self._load, self.current, self.problem = load, load(), ""
        self._next: GridPredictor | None = None
        # So the first step loads again, and no promotion during the start is missed.
        self._seen: object = None
        self._retry_at = float("inf")

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Call `step` on a thread of its own, until the block ends."""

        def follow() -> None:
            while not stopped.wait(_PAUSE_SECONDS):
                try:
                    self.step()
                except Exception as error:
                    self._report(f"{type(error).__name__}: {error}")

        stopped = threading.Event()
        threading.Thread(target=follow, daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def step(self) -> None:
        """Look for parties that are down and for a change of model. It waits for no party."""
        self.current.asker.probe(only_failed=True)
        if (stamp := self._stamp()) != self._seen or time.monotonic() >= self._retry_at:
            self._seen, self._next, self._retry_at = stamp, None, float("inf")
            try:
                loaded = self._load()
            except VflError as error:
                self._retry_at = time.monotonic() + _RETRY_SECONDS
                self._report(str(error))
                return
            self.problem = ""
            if loaded.model.manifest.model != self.current.model.manifest.model:
                self._next, self.problem = loaded, f"The parties are preparing {loaded.title}."
                logger.info("%s", self.problem)
        if (waiting := self._next) is None:
            return
        waiting.asker.probe(only_failed=True)
        # A party that is slow to seal its table, or refuses this model, holds it up even if the
        # others could stand in. One that fails for the present model too does not.
        failing = self.current.asker.failing().keys()
        if waiting.asker.unheard() - failing:
            return
        try:
            if refusing := {p: c for p, c in waiting.asker.refusing().items() if p not in failing}:
                raise NeededError(refusing, "Have that corrected, or roll back.")
            waiting.check_ready()
        except VflError as error:
            self._report(f"{waiting.title} cannot be served yet. {error}")
            return
        self.current, self._next, self.problem = waiting, None, ""
        logger.info("Serving %s", waiting.title)

    def _report(self, problem: str) -> None:
        if problem != self.problem:
            logger.warning("The model in use stays as it is: %s", problem)
        self.problem = problem

    def _stamp(self) -> object:
        watched = HolderStore(self.current.home).promotions, self.current.files.manifest
        return [file_stamp(path) for path in watched]
