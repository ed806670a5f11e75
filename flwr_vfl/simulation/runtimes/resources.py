"""Fit the parties' and the server's shares of CPUs and GPUs into a Ray cluster."""

import itertools
import time
from collections.abc import Mapping, Sequence

from flwr_vfl.errors import InputError
from flwr_vfl.simulation.runtimes.ray_cluster import RayOptions

Resources = Mapping[str, float]

_WAIT_SECONDS = 15
_ROUNDING = 1e-9


def actor_cpus(nodes: Sequence[tuple[Resources, Resources]], options: RayOptions) -> float | None:
    """Return the CPUs to ask for per actor, given each node's total and free resources.

    Flower starts as many actors as the totals divide into, and waits for ever on one that Ray
    cannot place. So this is the smallest multiple of `party_cpus` at which all of them fit beside
    the server and other jobs, or None if there is none.
    """
    gpus = options.party_gpus

    def started(total: Resources, cpus: float) -> int:
        count = int(total.get("CPU", 0) / cpus)
        return min(count, int(total.get("GPU", 0) / gpus)) if gpus else count

    def room(free: Resources, cpus: float) -> int:
        count = int(free.get("CPU", 0) / cpus + _ROUNDING)
        if not gpus:
            return count
        # A share cannot span two GPUs.
        whole, rest = divmod(max(0.0, free.get("GPU", 0)) + _ROUNDING, 1)
        return min(count, int(whole) * int(1 / gpus) + int(rest / gpus))

    for multiple in itertools.count(1):
        cpus = multiple * options.party_cpus
        if not any(started(total, cpus) for total, _ in nodes):
            break
        if all(started(total, cpus) <= room(free, cpus) for total, free in nodes):
            return cpus
    return None


def plan_actors(options: RayOptions) -> dict[str, float]:
    """Return the resources of each actor on the connected cluster, leaving the server's share."""
    import ray
    from ray._private.state import available_resources_per_node

    def cpus_beside_server(free: Mapping[str, Resources]) -> float | None:
        own = dict(free.get(here, {}))
        own["GPU"] = own.get("GPU", 0) - options.server_gpus
        left = {**free, here: own}
        return actor_cpus([(total, left.get(node, {})) for node, total in totals.items()], options)

    here = ray.get_runtime_context().get_node_id()
    totals = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    if options.server_gpus > totals[here].get("GPU", 0):
        raise InputError("server_gpus is set, and Ray has no GPU on this machine. Leave it out.")
    need = f"A party needs {options.party_cpus:g} CPU and {options.party_gpus:g} GPU"
    if cpus_beside_server(totals) is None:
        have = "; ".join(
            f"{t.get('CPU', 0):g} CPU, {t.get('GPU', 0):g} GPU" for t in totals.values()
        )
        raise InputError(
            f"{need}, the server {options.server_gpus:g} GPU, and Ray's nodes have {have}. Lower "
            "party_cpus, party_gpus or server_gpus."
        )
    # A job that has just ended takes a moment to give its resources back.
    deadline = time.monotonic() + _WAIT_SECONDS
    while (cpus := cpus_beside_server(available_resources_per_node())) is None:
        if time.monotonic() > deadline:
            raise InputError(
                f"{need}. Flower puts actors on every node, and other jobs leave one no room. "
                "Wait for them, or use another cluster."
            )
        time.sleep(0.2)
    return {"num_cpus": cpus, "num_gpus": options.party_gpus}


def reserve_for_server(gpus: float) -> None:
    """Book a share of one of this machine's GPUs, until this process leaves the cluster."""
    import ray

    if not gpus:
        return
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    group = ray.util.placement_group([{"GPU": gpus}], bundle_label_selector=[here])
    if not group.wait(timeout_seconds=_WAIT_SECONDS):
        raise InputError(
            f"This machine has no GPU with {gpus:g} free for the server. Lower server_gpus, or "
            "under 'flwr run' raise client-resources-num-cpus, so that fewer parties run at once."
        )
