"""Start Ray quietly or attach to a cluster, and run apps on Flower's simulation over it."""

import logging
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.supercore import telemetry
from pydantic import Field, PositiveFloat

from flwr_vfl.errors import InputError
from flwr_vfl.runtimes.quiet import LOOPBACK, QUIET, environment, quiet_home
from flwr_vfl.settings import Settings

T = TypeVar("T")


class RayOptions(Settings):
    """The resources of a simulation on Ray. GPU shares may be fractions."""

    party_cpus: PositiveFloat = 1
    party_gpus: float = Field(default=0, ge=0)
    server_gpus: float = Field(default=0, ge=0, le=1)
    ray_address: str | None = None


@contextmanager
def ray_cluster(address: str | None) -> Iterator[None]:
    """Connect to the cluster at `address` or ``RAY_ADDRESS``, or else start one on loopback."""
    address = address or os.environ.get("RAY_ADDRESS")
    with quiet_home() as home, environment(QUIET | ({} if address else LOOPBACK)):
        import ray

        worker = {"PYTHONPATH": os.pathsep.join(sys.path), "HOME": str(Path.home())}
        try:
            with environment(worker | {"HOME": home, "USERPROFILE": home}):
                ray.init(
                    # Left unset, Ray would follow a stale note of some earlier cluster.
                    address or "local",
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    runtime_env={"env_vars": worker | QUIET},
                    ignore_reinit_error=True,
                )
        except ConnectionError as error:
            raise InputError(
                f"No Ray cluster answers at {address}. Start it, or leave ray_address out."
            ) from error
        try:
            yield
        finally:
            ray.shutdown()


def run_on_ray(
    main: Callable[[Grid], T], app: ClientApp, nodes: int, options: RayOptions, shared: Path
) -> T:
    """Return ``main(grid)`` for a simulation of `nodes` nodes, whose stores lie under `shared`."""
    server, results = ServerApp(), []

    @server.main()
    def run(grid: Grid, context: Context) -> None:
        results.append(main(grid))

    with ray_cluster(options.ray_address), _quiet_flower():
        from flwr.simulation import run_simulation

        _check_shared_disk(shared)
        _reserve(options)
        resources = {"num_cpus": options.party_cpus, "num_gpus": options.party_gpus}
        run_simulation(server, app, nodes, backend_config={"client_resources": dict(resources)})
    return results[0]


@contextmanager
def _quiet_flower() -> Iterator[None]:
    # Flower reads its switch once, on import, which has long happened.
    enabled, telemetry.FLWR_TELEMETRY_ENABLED = telemetry.FLWR_TELEMETRY_ENABLED, "0"

    def is_news(record: logging.LogRecord) -> bool:
        return "`run_simulation` function is deprecated" not in record.getMessage()

    logging.getLogger("flwr").addFilter(is_news)
    try:
        yield
    finally:
        logging.getLogger("flwr").removeFilter(is_news)
        telemetry.FLWR_TELEMETRY_ENABLED = enabled


def _reserve(options: RayOptions) -> None:
    """Check that a party fits, and keep the server's share of a GPU from the parties."""
    import ray

    have = ray.cluster_resources()
    needs = {"CPU": options.party_cpus, "GPU": options.party_gpus + options.server_gpus}
    for resource, need in needs.items():
        if need > have.get(resource, 0):
            raise InputError(
                f"This run needs {need:g} {resource}(s) at least, and Ray has "
                f"{have.get(resource, 0):g}. Lower party_cpus, party_gpus or server_gpus."
            )
    if options.server_gpus:
        here = f"node:{ray.util.get_node_ip_address()}"
        group = ray.util.placement_group([{"GPU": options.server_gpus, here: 0.001}])
        if not group.wait(timeout_seconds=30):
            raise InputError("This machine has no free GPU for the server. Lower server_gpus.")


def _check_shared_disk(folder: Path) -> None:
    """Refuse a cluster on which a party's next message could land where its store is not."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    machines = [node for node in ray.nodes() if node["Alive"]]
    if len(machines) == 1:
        return
    marker = folder / f".{secrets.token_hex(8)}"
    folder.mkdir(parents=True, exist_ok=True)
    marker.touch()
    try:
        for machine in machines:
            there = NodeAffinitySchedulingStrategy(machine["NodeID"], soft=False)
            probe = ray.remote(lambda: marker.exists()).options(
                num_cpus=0, scheduling_strategy=there
            )
            if not ray.get(probe.remote()):
                raise InputError(
                    f"The Ray node {machine['NodeManagerAddress']} cannot see {folder}. Simulated "
                    "parties move between nodes, so put the output folder and the data on a disk "
                    "that all nodes share."
                )
    finally:
        marker.unlink()
