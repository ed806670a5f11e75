"""Look at the processes that a cluster's own have started, through Linux's ``/proc``."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from simulations.deployment.cluster import LINK, Cluster

# Fields of /proc/PID/stat, counted from the one after the command's name.
_PARENT, _TICKS = 1, slice(11, 15)


def cpu_seconds(cluster: Cluster) -> float:
    """Return the CPU time of the running processes, and of the children they have waited for."""
    family = _family(process.pid for process in cluster.processes.values())
    ticks = sum(int(field) for fields in family.values() for field in fields[_TICKS])
    return ticks / os.sysconf("SC_CLK_TCK")


def resident_megabytes(pid: int) -> float:
    """Return the memory of one process."""
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def server_app_pid(cluster: Cluster) -> int:
    """Return the id of the process in which the SuperLink runs the ServerApp."""
    family = _family([cluster.processes[LINK].pid])
    (pid,) = (p for p in family if b"flwr-serverapp" in Path(f"/proc/{p}/cmdline").read_bytes())
    return pid


def _family(roots: Iterable[int]) -> dict[int, list[str]]:
    everyone = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            everyone[int(folder.name)] = (folder / "stat").read_text().rpartition(")")[2].split()
    family = set(roots)
    while young := {p for p, fields in everyone.items() if int(fields[_PARENT]) in family} - family:
        family |= young
    return {pid: everyone[pid] for pid in family}
