"""Run apps on Flower's simulation over Ray."""

import contextlib
import functools
import logging
import os
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from flwr_vfl.flower import ray_simulation, telemetry
from flwr_vfl.simulation.runtimes.ray_cluster import RayOptions, check_shared_disk, ray_cluster
from flwr_vfl.simulation.runtimes.resources import plan_actors, reserve_for_server


@contextmanager
def ray_grid(app: ClientApp, nodes: int, options: RayOptions, shared: Path) -> Iterator[Grid]:
    """Yield the grid of a simulation of `nodes` nodes, whose stores lie under `shared`.

    Flower would run the server in a thread of its own, which Ctrl-C cannot stop. So the simulation
    gets the thread, and its ServerApp only hands the grid to the caller's.
    """
    run_simulation = ray_simulation()
    server, finished = ServerApp(), threading.Event()
    grids: queue.Queue[Grid | None] = queue.Queue()

    @server.main()
    def hand_over(grid: Grid, context: Context) -> None:
        grids.put(grid)
        finished.wait()

    _quieten_flower()
    with ray_cluster(options.ray_address), ThreadPoolExecutor(1) as thread:
        config: Any = {"client_resources": plan_actors(options)}
        check_shared_disk(shared)
        reserve_for_server(options.server_gpus)
        try:
            run = thread.submit(run_simulation, server, _SentOnce(app), nodes, "ray", config)
            run.add_done_callback(lambda _: grids.put(None))
            if (grid := grids.get()) is not None:
                yield grid
        finally:
            finished.set()
        run.result()


class _SentOnce(ClientApp):
    """Stands in for an app that may hold data, since Flower sends its app with every message."""

    def __init__(self, app: ClientApp) -> None:
        import ray

        super().__init__()
        self._stored, self._folder = ray.put(app), Path.cwd()

    def __call__(self, message: Message, context: Context) -> Message:
        return _fetch(self._stored, self._folder)(message, context)


@functools.lru_cache(maxsize=1)
def _fetch(stored: Any, folder: Path) -> ClientApp:
    import ray

    # A cluster's workers start in a folder of their own, and the job's paths may be relative.
    with contextlib.suppress(OSError):
        os.chdir(folder)
    _quieten_flower()
    app: ClientApp = ray.get(stored)
    return app


def _quieten_flower() -> None:
    # Flower read its switch on import. It stays off: the last event is sent by a late thread.
    telemetry.FLWR_TELEMETRY_ENABLED = "0"
    logging.getLogger("flwr").addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    routine = ("`run_simulation` function is deprecated", "Manually terminating")
    return not any(text in record.getMessage() for text in routine)
