"""The tally of the latest rows, for an endpoint that scores a few at a time."""

import threading
from collections import deque

import numpy as np

from flwr_vfl.monitoring.stability import Array

WINDOW_ROWS = 2000

_BLOCK_ROWS = 250


class Window:
    """Adds up tallies in blocks, and drops the oldest block once the rest have `WINDOW_ROWS`."""

    def __init__(self) -> None:
        self._blocks: deque[Array] = deque()
        self._lock = threading.Lock()

    def add(self, tally: Array) -> bool:
        """Take in the tally of some rows. Return whether that completed a block."""
        with self._lock:
            blocks = self._blocks
            is_open = blocks and blocks[-1][0] < _BLOCK_ROWS
            blocks.append(blocks.pop() + tally if is_open else tally)
            while sum(block[0] for block in blocks) - blocks[0][0] >= WINDOW_ROWS:
                blocks.popleft()
            return bool(blocks[-1][0] >= _BLOCK_ROWS)

    def total(self) -> Array:
        """Return the tally of the window."""
        with self._lock:
            return np.asarray(np.sum(self._blocks or [[0]], axis=0))
