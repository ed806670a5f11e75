"""The ServerApp of ``flwr run .``: train the run config's job, or else the embedded digits."""

import time

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from flwr_vfl import Job

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Train, and say where the model is."""
    job = Job.from_context(context, count_nodes(grid))
    strategy = job.strategy()
    strategy.start(grid, ArrayRecord(), num_rounds=job.rounds, timeout=job.timeout)
    print(f"Test scores: {strategy.metrics['test']}. The model is in {job.out.absolute()}")


def count_nodes(grid: Grid) -> int:
    """Wait until the simulation has stopped adding nodes, and return how many there are."""
    before, now = -1, 0
    while not now or now != before:
        time.sleep(1)
        before, now = now, len(list(grid.get_node_ids()))
    return now
