"""A grid in this process on which a slow node holds up no other."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from flwr_vfl.simulation.runtimes.local import LocalGrid


class ThreadedGrid(LocalGrid):
    """Each node answers its messages in order, on a thread of its own."""

    def __init__(self, app: ClientApp, nodes: int) -> None:
        super().__init__(app, nodes)
        self._threads: dict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))

    def dispatch(self, message: Message, context: Context) -> None:
        """Have the node answer in the background."""
        self._threads[context.node_id].submit(super().dispatch, message, context)
