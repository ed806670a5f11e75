"""Pull replies without letting one of them hold up the rest."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future, wait

from flwr.app import Message
from flwr.serverapp import Grid

_WAIT_SECONDS = 0.25


class ReplyPoller:
    """Replies from a grid, each pulled on a thread of its own.

    Flower's ``pull_messages`` waits for a reply's whole upload. If the sender dies in the middle,
    it blocks for three minutes, whatever the caller's timeout.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._pulls: dict[str, Future[list[Message]]] = {}

    def pull(self, ids: Iterable[str]) -> list[Message]:
        """Return the replies to these messages that have arrived whole, once each."""
        if getattr(self._grid, "is_in_process", False):
            return list(self._grid.pull_messages(list(ids)))
        # One after another: each locks the SuperLink's database, and those that collide sleep.
        for id_ in [id_ for id_ in ids if id_ not in self._pulls]:
            wait([self._start(id_)], _WAIT_SECONDS)
        done = [id_ for id_, pull in self._pulls.items() if pull.done()]
        return [reply for id_ in done for reply in self._pulls.pop(id_).result()]

    def is_arriving(self, id_: str) -> bool:
        """Whether a reply to this message has been begun, and is not yet whole."""
        return id_ in self._pulls

    def _start(self, id_: str) -> Future[list[Message]]:
        def pull() -> None:
            try:
                future.set_result(list(self._grid.pull_messages([id_])))
            except BaseException as error:
                future.set_exception(error)

        future = self._pulls[id_] = Future[list[Message]]()
        # An executor's threads would keep the process alive until they return.
        threading.Thread(target=pull, daemon=True).start()
        return future
