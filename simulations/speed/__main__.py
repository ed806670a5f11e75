"""Measure flwr_vfl's speed against baselines that run beside it."""

import argparse
import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from flwr.app import Context, Message, RecordDict

from flwr_vfl import Job, simulated_party_app, train
from flwr_vfl.simulation.runtimes.ray_simulation import ray_grid
from simulations.federations import print_row
from simulations.speed.full_batch import add_party_handlers, exchange, full_batch
from simulations.speed.pooled import pooled
from simulations.speed.product import undefended
from simulations.speed.workload import Clock, Reading, Workload

Row = tuple[str, str, float, float]
"""What was measured, against what, and flwr_vfl's and the baseline's figures."""

_MOST_STEPS = 200
_MOST_EPOCHS = 30


def on_ray(workload: Workload, out: Path) -> Iterator[Row]:
    """Compare with the full-batch protocol, on the same actors."""
    job = Job.parse(workload.keys(out), "the benchmark")
    app = simulated_party_app(lambda context, nodes: job)
    add_party_handlers(app, workload)

    @app.query("warm")
    def warm(message: Message, context: Context) -> Message:
        _warm_up()
        return Message(RecordDict(), reply_to=message)

    with ray_grid(app, len(workload.parties), job, out) as grid:
        while len(list(grid.get_node_ids())) < len(workload.parties):
            pass
        exchange(grid, "query.warm", [RecordDict() for _ in workload.parties])
        ours = _finish("flwr_vfl", workload, undefended(workload, job, grid))
        theirs = _finish("full batch", workload, full_batch(workload, grid, _MOST_STEPS))
    yield "exchanges to the goal", "full batch", ours.exchanges, theirs.exchanges
    yield "seconds to the goal on Ray", "full batch", ours.seconds, theirs.seconds


def in_process(workload: Workload, out: Path) -> Iterator[Row]:
    """Compare with pooled training."""
    ours = _finish(
        "flwr_vfl", workload, undefended(workload, Job.parse(workload.keys(out), "the benchmark"))
    )
    theirs = _finish("pooled", workload, pooled(workload, _MOST_EPOCHS, 256))
    yield from _times("to the goal in process", "pooled", ours, theirs)


def batch_step(workload: Workload, out: Path) -> Iterator[Row]:
    """Time the steps of one epoch of the batch schedule, and of pooled training."""
    job = Job.parse(workload.keys(out, schedule="batch"), "the benchmark")
    # Any accuracy ends the run after one epoch, but only a trained model has some.
    ours = undefended(replace(workload, goal=1e-9), job)
    theirs = pooled(replace(workload, goal=math.inf), 1, job.batch_size)
    steps = math.ceil(len(workload.targets[0]) / job.batch_size)

    def per_1000(readings: list[Reading]) -> Reading:
        (first, last), scale = readings, 1000 / steps
        wall, cpu = last.seconds - first.seconds, last.cpu_seconds - first.cpu_seconds
        return replace(last, seconds=scale * wall, cpu_seconds=scale * cpu)

    yield from _times("per 1,000 batch steps", "pooled", per_1000(ours), per_1000(theirs))


def defence(workload: Workload, out: Path) -> Iterator[Row]:
    """Time whole default trainings, with and without RVFR."""
    readings = []
    for defense in ("rvfr", "none"):
        clock, metrics = Clock(), train(**workload.keys(out / defense, defense=defense))
        readings.append(clock.read(metrics["test"]["accuracy"], metrics["exchanges"]))
    yield from _times("of a whole RVFR training", "undefended", *readings)


MEASURES: dict[str, Callable[[Workload, Path], Iterator[Row]]] = {
    "ray": on_ray,
    "pooled": in_process,
    "batch": batch_step,
    "rvfr": defence,
}


def _times(what: str, baseline: str, ours: Reading, theirs: Reading) -> Iterator[Row]:
    yield f"seconds {what}", baseline, ours.seconds, theirs.seconds
    yield f"CPU seconds {what}", baseline, ours.cpu_seconds, theirs.cpu_seconds


def _finish(method: str, workload: Workload, readings: list[Reading]) -> Reading:
    """Return the reading at the goal. Whoever never gets there has no finite figure."""
    history = " ".join(f"{reading.accuracy:.4f}" for reading in readings[1:][-12:])
    logging.getLogger(__name__).warning(
        "%s, up to epoch %d: %s", method, len(readings) - 1, history
    )
    return (
        readings[-1]
        if readings[-1].accuracy >= workload.goal
        else Reading(0, math.inf, math.inf, math.inf)
    )


def _warm_up() -> None:
    """Pay for the imports that would otherwise count against whoever runs first."""
    import sklearn.metrics  # noqa: F401

    import flwr_vfl.clients.replies
    import flwr_vfl.data.features.preprocessing
    import flwr_vfl.data.sources.reading  # noqa: F401

    torch.optim.Adam([torch.zeros(1)], fused=True).step()


def main(arguments: list[str] | None = None) -> None:
    """Run the benchmark, and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with labels.csv and an .npz per party")
    parser.add_argument("--only", nargs="+", default=list(MEASURES), choices=MEASURES)
    parser.add_argument("--goal", type=float, default=0.975, help="the validation accuracy")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args(arguments)
    if not (options.data / "labels.csv").is_file() or not any(options.data.glob("*.npz")):
        parser.error(f"{options.data} does not hold labels.csv and an .npz file per party")

    _warm_up()
    print_row(["seed", "measure", "baseline", "flwr_vfl", "the baseline's", "ratio"])
    for seed in options.seeds:
        workload = Workload.on(options.data, options.goal, seed)
        for name in options.only:
            with tempfile.TemporaryDirectory() as out:
                for what, baseline, ours, theirs in MEASURES[name](workload, Path(out)):
                    figures = (f"{value:.3g}" for value in (ours, theirs, ours / theirs))
                    print_row([seed, what, baseline, *figures])


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.WARNING)
    main()
