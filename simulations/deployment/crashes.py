"""Send SIGKILL to each kind of process during a training, and compare the predictions.

Every training starts from copies of the same secrets, and draws the same noise. It exits with 1 if
any predictions differ.
"""

import argparse
import os
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from flwr_vfl import Job
from flwr_vfl.protocol.envelope import STEP
from flwr_vfl.simulation.digits import digits_job
from simulations.deployment.cluster import LINK, Cluster
from simulations.deployment.descendants import server_app_pid
from simulations.deployment.launching import deployed, renew_stores, repeat_noise, run_or_exit
from simulations.federations import print_row

_VICTIM = "one"
_PARTIES = (_VICTIM, "other")


def _kill_supernode(cluster: Cluster) -> None:
    cluster.kill(_VICTIM)
    cluster.rejoin(_VICTIM, serve=True)


def _kill_serve(cluster: Cluster, *, during: bool) -> None:
    """Kill ``flwr-vfl serve``, and start it again once the label holder has noticed."""
    name, store = f"{_VICTIM}-serve", cluster.folder / "parties" / _VICTIM / "store"
    if during:
        # A party saves a request's number before it starts to work on it.
        (turn,) = store.glob("models/*/turn.safetensors")
        before = turn.stat().st_mtime_ns
        while turn.stat().st_mtime_ns == before:
            time.sleep(0.001)
    else:
        sent = cluster.output(_VICTIM).count("Sent successfully")
        cluster.wait_until(lambda: cluster.output(_VICTIM).count("Sent successfully") > sent, name)
    cluster.kill(name)
    began = time.monotonic()
    cluster.wait_until(lambda: "Looking for it again" in cluster.output("run"), "run")
    noticed = next(line for line in cluster.output("run").splitlines() if "Looking for" in line)
    print(f"After {time.monotonic() - began:.0f} s: {noticed}")
    cluster.start_serving(_VICTIM)


def _kill_server_app(cluster: Cluster) -> None:
    os.kill(server_app_pid(cluster), signal.SIGKILL)


def _kill_superlink(cluster: Cluster) -> None:
    cluster.kill(LINK)
    cluster.start_link()


_CRASHES: dict[str, Callable[[Cluster], None]] = {
    "supernode": _kill_supernode,
    "serve-between": lambda cluster: _kill_serve(cluster, during=False),
    "serve-during": lambda cluster: _kill_serve(cluster, during=True),
    "serverapp": _kill_server_app,
    "superlink": _kill_superlink,
}


def _job(folder: Path) -> Job:
    keys = digits_job(2)
    keys["labels"].to_csv(folder / "labels.csv", index=False)
    parties = {name: folder / f"{name}.npz" for name in _PARTIES}
    for file, (ids, images) in zip(parties.values(), keys["parties"].values(), strict=True):
        np.savez(file, id=ids, x=images)
    keys |= {"labels": folder / "labels.csv", "parties": parties, "out": folder / "deployment"}
    return Job.parse(keys | {"seed": 0}, "digits")


def _train(cluster: Cluster, crash: Callable[[Cluster], None]) -> str:
    """Train with a crash between the two sets of sums, and return how the training went on."""

    def steps() -> int:
        return cluster.output(_VICTIM).count(f"Receiving: {STEP}")

    before = steps()
    cluster.submit("run")
    cluster.wait_until(lambda: steps() == before + 2, "run")
    crash(cluster)
    status, output = cluster.finish("run")
    if not status:
        return "by itself" if "Looking for it again" in output else "undisturbed"
    print(output.splitlines()[-1])
    return "resumed" if "Resuming" in run_or_exit(cluster) else "from the start"


def _predictions(cluster: Cluster) -> bytes:
    run_or_exit(cluster, action="predict")
    return (cluster.holder / "store" / "predictions" / "default" / "train.csv").read_bytes()


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(_CRASHES), choices=list(_CRASHES))
    options, same = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        job = _job(Path(folder))
        with deployed(job, _PARTIES) as cluster:
            repeat_noise(job)
            run_or_exit(cluster)
            undisturbed = _predictions(cluster)
            print_row(["killed", "went on", "same predictions"])
            for name in options.only:
                renew_stores(job)
                how = _train(cluster, _CRASHES[name])
                same.append(_predictions(cluster) == undisturbed)
                print_row([name, how, same[-1]])
    raise SystemExit(not all(same))


if __name__ == "__main__":
    main()
