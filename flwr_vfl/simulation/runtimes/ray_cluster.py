"""Start Ray quietly or attach to a cluster."""

import logging
import os
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pydantic import Field

from flwr_vfl.errors import InputError
from flwr_vfl.settings import Settings
from flwr_vfl.simulation.runtimes.quiet import (
    HIDE_UNBOOKED_GPUS,
    LOOPBACK,
    QUIET,
    environment,
    quiet_home,
)

_CONNECT_SECONDS = 10


class RayOptions(Settings):
    """The resources of a simulation on Ray. GPU shares are fractions of one GPU."""

    party_cpus: float = Field(default=1, ge=0.01)
    party_gpus: float = Field(default=0, ge=0, le=1)
    server_gpus: float = Field(default=0, ge=0, le=1)
    ray_address: str | None = None


@contextmanager
def ray_cluster(address: str | None) -> Iterator[None]:
    """Connect to the cluster at `address` or ``RAY_ADDRESS``, or else start one on loopback."""
    import ray
    from ray._private import ray_constants

    address = address or os.environ.get("RAY_ADDRESS") or "local"
    # Workers inherit neither this process's import path nor, on a cluster, its environment.
    paths = {"PYTHONPATH": os.pathsep.join(str(Path(p).absolute()) for p in sys.path)}
    worker = QUIET | HIDE_UNBOOKED_GPUS | paths
    with ExitStack() as stack:
        own = dict(worker)
        if address == "local":
            home = stack.enter_context(quiet_home())
            homes = [name for name in ("HOME", "USERPROFILE") if name in os.environ]
            worker |= {name: os.environ[name] for name in homes}
            own |= LOOPBACK | dict.fromkeys(["HOME", *homes], home)
            # This process read the variable when it imported Ray, which may be long ago.
            before = ray_constants.ENABLE_RAY_CLUSTER
            stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", before)
            ray_constants.ENABLE_RAY_CLUSTER = False
        stack.callback(ray.shutdown)
        try:
            if address not in ("local", "auto"):
                _check_reachable(address)
            with environment(own):
                ray.init(
                    # Left unset, Ray would follow a stale note of some earlier cluster.
                    address,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    runtime_env={"env_vars": worker},
                    ignore_reinit_error=True,
                )
        except ConnectionError as error:
            raise InputError(
                f"No Ray cluster answers at {address}. Start it, or leave ray_address and "
                "RAY_ADDRESS out to run on this machine."
            ) from error
        yield


def check_shared_disk(folder: Path) -> None:
    """Refuse a cluster on which a party's next message could land where its store is not."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = ray.get_runtime_context().get_node_id()
    others = [n for n in ray.nodes() if n["Resources"].get("CPU") and n["NodeID"] != here]
    if not others:
        return
    marker = folder / f".{secrets.token_hex(8)}"
    folder.mkdir(parents=True, exist_ok=True)
    marker.touch()
    try:
        probe = ray.remote(num_cpus=0)(lambda: marker.exists())
        places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in others)
        seen = ray.get([probe.options(scheduling_strategy=place).remote() for place in places])
    finally:
        marker.unlink()
    if blind := [n["NodeManagerAddress"] for n, sees in zip(others, seen, strict=True) if not sees]:
        raise InputError(
            f"The Ray node at {', '.join(blind)} cannot see {folder}. Simulated parties move "
            "between nodes, so put the output folder and the data on a disk that all nodes share."
        )


def _check_reachable(address: str) -> None:
    """Fail at once where nothing listens. Ray would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal():
        raise InputError(
            f"'{address}' is not a Ray address that a simulation can use. Give the head's "
            "HOST:PORT or 'auto', on a machine of the cluster."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise ConnectionError from error
