"""Take a model through its whole life on real processes behind the gateway, under steady calls.

It trains, serves, adds labels, trains again, compares, promotes, adds a partner, rolls back and
kills two parties. It exits with 1 if any of the checks that it prints fails.
"""

import argparse
import contextlib
import logging
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w

from flwr_vfl import Job
from flwr_vfl.deployment.label_holder import DEFAULT_FILE
from flwr_vfl.log import logger
from flwr_vfl.settings import merged, read_toml
from simulations.deployment import lifecycle_checks as checks
from simulations.deployment.cluster import Cluster
from simulations.deployment.launching import deployed, run_or_exit
from simulations.deployment.lifecycle_checks import (
    DOWN,
    FIRST,
    LATER,
    QUIET,
    RETRAINING,
    SECOND,
    THIRD,
)
from simulations.deployment.traffic import Traffic, start_endpoint
from simulations.federations import federation, print_row

NEEDED, MINOR, JOINING = "bureau", "profile", "payments"

_EARLY_SHARE = 2 / 3
_WATCHED_SECONDS = 10


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with one folder per federation")
    parser.add_argument("--rows", type=int, default=3000, help="of credit, on every side")
    parser.add_argument("--rate", type=float, default=2, help="calls a second")
    parser.add_argument("--work", type=Path, help="a new folder that keeps the files and logs")
    options = parser.parse_args()
    logger.setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.work or Path(temporary)).absolute()
        job, ids = _job(options.data, folder, options.rows)
        print_row(["step", "seconds"])
        with deployed(job, job.names) as cluster:
            traffic = _live(cluster, folder, ids, options.rate)
        later = job.model_copy(update={"labels": folder / f"{LATER}.csv"})
        passed = [
            checks.check_calls(traffic.calls, job.out),
            checks.check_evaluation(job, later),
            checks.check_joining(job.out),
        ]
    raise SystemExit(not all(passed))


def _job(data: Path, folder: Path, rows: int) -> tuple[Job, list[str]]:
    """Write a sample of credit that every party holds, and return the first job and the ids."""
    keys = federation(data, "credit")
    files = {LATER: keys["labels"]} | {n: keys["parties"][n] for n in (NEEDED, MINOR, JOINING)}
    frames = {name: pd.read_csv(file, dtype=str) for name, file in files.items()}
    common = sorted(set.intersection(*(set(frame["id"]) for frame in frames.values())))
    ids = pd.Series(common).sample(rows, random_state=0).tolist()
    frames["early"] = frames[LATER][frames[LATER]["id"].isin(ids[: int(_EARLY_SHARE * rows)])]
    folder.mkdir(parents=True, exist_ok=True)
    for name, frame in frames.items():
        frame[frame["id"].isin(ids)].to_csv(folder / f"{name}.csv", index=False)
    keys |= {"labels": folder / "early.csv", "out": folder / "deployment", "seed": 0}
    parties = {name: folder / f"{name}.csv" for name in (NEEDED, MINOR)}
    return Job.parse(keys | {"parties": parties}, "credit"), ids


def _live(cluster: Cluster, folder: Path, ids: list[str], rate: float) -> Traffic:
    holder, parties = cluster.holder / DEFAULT_FILE, cluster.folder / "parties"
    with _step("train"):
        run_or_exit(cluster, model=FIRST)
    with _step("serve"):
        cluster.call(f"flwr-vfl models store --promote {FIRST}", cluster.holder)
        traffic = Traffic(start_endpoint(cluster), ids, rate)
    traffic.phase = QUIET
    with traffic.running():
        time.sleep(2 * _WATCHED_SECONDS)
        labels = {LATER: str(folder / f"{LATER}.csv")}
        _edit(holder, labels=labels, rows=labels)
        for name in (NEEDED, MINOR):
            _edit(parties / name / "party.toml", data={LATER: str(folder / f"{name}.csv")})
        with _step(RETRAINING, traffic):
            run_or_exit(cluster, model=SECOND, dataset=LATER)
        with _step("compare", traffic):
            run_or_exit(cluster, action="evaluate", model=SECOND, against=FIRST, dataset=LATER)
        with _step("promote", traffic):
            _switch(cluster, traffic, f"--promote {SECOND}", SECOND)
        with _step("add a partner", traffic):
            _join(cluster, folder / f"{JOINING}.csv")
            run_or_exit(cluster, model=THIRD, base=SECOND, dataset=LATER)
        with _step("promote again", traffic):
            _switch(cluster, traffic, f"--promote {THIRD}", THIRD)
        with _step("roll back", traffic):
            _switch(cluster, traffic, "--roll-back", SECOND)
        for name in (MINOR, NEEDED):
            # Calls that are under way at the kill must not count against the phase before it.
            traffic.phase = f"kill {name}"
            time.sleep(_WATCHED_SECONDS)
            with _step(f"kill {name}", traffic):
                _kill(cluster, traffic, name)
            traffic.phase = f"{DOWN} {name}"
            time.sleep(_WATCHED_SECONDS)
            print_row(
                [f"/ready without {name}", f"HTTP {traffic.client.get('/ready').status_code}"]
            )
    return traffic


@contextlib.contextmanager
def _step(name: str, traffic: Traffic | None = None) -> Iterator[None]:
    began = time.monotonic()
    if traffic:
        traffic.phase = name
    yield
    print_row([name, round(time.monotonic() - began)])


def _switch(cluster: Cluster, traffic: Traffic, flags: str, model: str) -> None:
    """Change the model in use, and wait until a later call is answered by `model`."""
    cluster.call(f"flwr-vfl models store {flags}", cluster.holder)
    since = len(traffic.calls)
    cluster.wait_until(
        lambda: any(call.body.get("model") == model for call in traffic.calls[since:]), "endpoint"
    )


def _join(cluster: Cluster, file: Path) -> None:
    """Add a partner as the manual says."""
    holder, own = cluster.holder / DEFAULT_FILE, cluster.folder / "parties" / JOINING
    own.mkdir()
    keys = {"name": JOINING, "store": "store", "data": dict.fromkeys(("train", LATER), str(file))}
    (own / "party.toml").write_text(tomli_w.dumps(keys))
    _edit(holder, parties=[*read_toml(holder)["parties"], JOINING])
    cluster.register(JOINING)
    cluster.start_node(JOINING, serve=True)
    cluster.wait_until_joined(JOINING)


def _kill(cluster: Cluster, traffic: Traffic, party: str) -> None:
    """Send SIGKILL to a party's processes, and wait until ``/ready`` names it."""
    traffic.dead.add(party)
    cluster.kill(party)
    cluster.kill(f"{party}-serve")

    def is_known() -> bool:
        time.sleep(1)
        return party in traffic.client.get("/ready").json()["failed"]

    cluster.wait_until(is_known, "endpoint")


def _edit(file: Path, **keys: Any) -> None:
    """Change a settings file in one step, since running processes read it."""
    draft = file.with_suffix(".draft")
    draft.write_text(tomli_w.dumps(merged(read_toml(file), keys)))
    draft.replace(file)


if __name__ == "__main__":
    main()
