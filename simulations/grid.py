"""A resumable grid of experiments, run in turn or as parallel Ray tasks."""

import argparse
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from flwr_vfl.errors import InputError
from flwr_vfl.simulation.runtimes.ray_cluster import ray_cluster
from flwr_vfl.store import storage

Result = dict[str, Any]
Cells = Mapping[str, tuple[Any, ...]]


@dataclass(frozen=True)
class RayTasks:
    """Where the cells run, and what each one gets."""

    cpus: float = 1
    gpus: float = 0
    address: str | None = None

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        """Add the flags that `from_arguments` reads."""
        parser.add_argument("--ray", action="store_true", help="run the cells as Ray tasks")
        parser.add_argument("--ray-address", help="of an existing cluster; implies --ray")
        parser.add_argument("--task-cpus", type=float, default=1)
        parser.add_argument("--task-gpus", type=float, default=0, help="a share; implies --ray")

    @classmethod
    def from_arguments(cls, given: argparse.Namespace) -> Self | None:
        """Return what the flags ask for, or None to run in this process."""
        wanted = given.ray or given.ray_address or given.task_gpus
        return cls(given.task_cpus, given.task_gpus, given.ray_address) if wanted else None


def run_grid(
    measure: Callable[..., Result], data: Any, cells: Cells, out: Path, tasks: RayTasks | None
) -> None:
    """Save ``measure(data, *arguments)`` as ``out/NAME.json`` for each cell that has no such file.

    `data` and the results travel through Ray, so its nodes need not share a disk.
    """
    due = {name: cell for name, cell in cells.items() if not (out / f"{name}.json").exists()}
    in_turn = ((name, measure(data, *cell)) for name, cell in due.items())
    results = _in_parallel(measure, data, due, tasks) if tasks and due else in_turn
    for done, (name, result) in enumerate(results, 1):
        storage.save_json(out / f"{name}.json", "result", result)
        print(f"{name} is done ({done} of {len(due)})", flush=True)


def _in_parallel(
    measure: Callable[..., Result], data: Any, cells: Cells, tasks: RayTasks
) -> Iterator[tuple[str, Result]]:
    import ray

    with ray_cluster(tasks.address):
        nodes = [node["Resources"] for node in ray.nodes()]
        if not any(n.get("CPU", 0) >= tasks.cpus and n.get("GPU", 0) >= tasks.gpus for n in nodes):
            raise InputError(
                f"No Ray node has {tasks.cpus:g} CPU and {tasks.gpus:g} GPU. Lower --task-cpus or "
                "--task-gpus."
            )
        task, shared = ray.remote(num_cpus=tasks.cpus, num_gpus=tasks.gpus)(measure), ray.put(data)
        names = {task.remote(shared, *cell): name for name, cell in cells.items()}
        failures = []
        while names:
            (ready,), _ = ray.wait(list(names))
            name = names.pop(ready)
            try:
                yield name, ray.get(ready)
            except ray.exceptions.RayError as error:
                # The other cells may be hours into their work.
                failures.append(error)
    if failures:
        raise failures[0]
