"""The ServerApp of a simulation that ``flwr run`` launched, on a Ray that Flower started."""

import time
from collections.abc import Callable

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from flwr_vfl.errors import InputError
from flwr_vfl.protocol.messages import Hello
from flwr_vfl.protocol.wire import address, pack
from flwr_vfl.simulation.job import Job
from flwr_vfl.simulation.runtimes.resources import reserve_for_server
from flwr_vfl.simulation.training import run_job

_START_SECONDS = 300


def simulated_server_app(job_of: Callable[[Context, int], Job]) -> ServerApp:
    """Return a ServerApp that trains a job, and writes the same folder as `train`.

    Parameters
    ----------
    job_of : callable
        As for `simulated_party_app`, which must be given the same.
    """
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        job = job_of(context, _wait_for_actors(grid))
        reserve_for_server(job.server_gpus)
        metrics = run_job(job, grid)
        print(*metrics["notes"], f"Test scores: {metrics['test']}", sep="\n")
        print(f"The model is in {job.out.absolute()}")

    return app


def _wait_for_actors(grid: Grid) -> int:
    """Return the number of nodes, once Flower has listed all of them and placed its actors."""
    deadline = time.monotonic() + _START_SECONDS
    while not (nodes := list(grid.get_node_ids())) and time.monotonic() < deadline:
        time.sleep(0.1)
    greetings = [address(pack(Hello()), Hello.message_type, node) for node in nodes[:1]]
    if not list(grid.send_and_receive(greetings, timeout=_START_SECONDS)):
        raise InputError(
            "No simulated node answers. Check that client-resources-num-cpus and "
            "client-resources-num-gpus fit this machine."
        )
    return len(list(grid.get_node_ids()))
