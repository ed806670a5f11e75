"""Find the process that a cluster's SuperLink has started, through Linux's ``/proc``."""

import contextlib
from pathlib import Path

from simulations.deployment.cluster import LINK, Cluster

# A field of /proc/PID/stat, counted from the one after the command's name.
_PARENT = 1


def server_app_pid(cluster: Cluster) -> int:
    """Return the id of the process in which the SuperLink runs the ServerApp."""
    family = _family(cluster.processes[LINK].pid)
    (pid,) = (p for p in family if b"flwr-serverapp" in Path(f"/proc/{p}/cmdline").read_bytes())
    return pid


def _family(root: int) -> set[int]:
    parents = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            fields = (folder / "stat").read_text().rpartition(")")[2].split()
            parents[int(folder.name)] = int(fields[_PARENT])
    family = {root}
    while young := {pid for pid, parent in parents.items() if parent in family} - family:
        family |= young
    return family
