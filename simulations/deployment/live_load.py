"""Load a deployed endpoint while a party is killed and restarted, and check every answer."""

import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import httpx
import numpy as np
import tomli_w

from flwr_vfl import Job, predict
from flwr_vfl.deployment.label_holder import DEFAULT_FILE
from flwr_vfl.settings import read_toml
from simulations.deployment.cluster import LINK, Cluster, listens
from simulations.deployment.descendants import resident_megabytes, server_app_pid
from simulations.federations import print_row

VICTIM = "bills"

_TOLERANCE = 1e-4
_SAMPLES = 10


@dataclass
class _Answer:
    id: str
    began: float
    seconds: float
    row: dict[str, Any] | None


def start_endpoint(cluster: Cluster, model: str = "default", **settings: Any) -> httpx.Client:
    """Run the app's endpoint as the process ``endpoint``, and return a client once it listens."""
    file, port = cluster.holder / DEFAULT_FILE, cluster.ports["endpoint"]
    file.write_text(tomli_w.dumps(read_toml(file) | {"endpoint": {"port": port, **settings}}))
    cluster.submit("endpoint", action="endpoint", model=model)
    cluster.wait_until(lambda: "Listening on" in cluster.output("endpoint"), "endpoint")
    token = (cluster.holder / "endpoint-token").read_text().strip()
    return httpx.Client(
        base_url=f"http://127.0.0.1:{port}",
        headers={"Authorization": f"Bearer {token}"},
        timeout=300,
        trust_env=False,
    )


def load(
    cluster: Cluster, simulated: Job, ids: list[str], clients: int, seconds: float, deadline: float
) -> None:
    """Print what `clients` callers get, each asking about one random id after another."""
    client = start_endpoint(cluster, deadline=deadline)
    curl = cluster.command("curl").replace("8080", str(client.base_url.port))
    print(cluster.call(curl.replace('"7"', f'"{ids[0]}"') + " --silent", cluster.folder))
    processes = {"endpoint": server_app_pid(cluster), "SuperLink": cluster.processes[LINK].pid}
    processes |= {name: cluster.processes[name].pid for name in ("bureau", "bureau-serve")}
    began = time.monotonic()

    def ask(seed: int) -> list[_Answer]:
        draws, answers = random.Random(seed), []
        while (at := time.monotonic() - began) < seconds:
            id_, row = draws.choice(ids), None
            try:
                reply = client.post("/v1/predict", json={"rows": [{"id": id_}]})
                (row,) = reply.raise_for_status().json()["predictions"]
            except httpx.HTTPError as error:
                print(f"Lost at {at:.0f} s: {error!r}")
            answers.append(_Answer(id_, at, time.monotonic() - began - at, row))
        return answers

    with ThreadPoolExecutor(clients + 1) as threads:
        asking = [threads.submit(ask, seed) for seed in range(clients)]
        outage = threads.submit(_kill_and_restart, cluster, began, seconds / 3)
        print_row(["at second", *(f"{name}, MB" for name in processes)])
        for second in np.linspace(0, seconds, _SAMPLES + 1):
            time.sleep(max(0, began + second - time.monotonic()))
            print_row([round(second), *(round(resident_megabytes(p)) for p in processes.values())])
    _report([answer for one in asking for answer in one.result()], simulated, *outage.result())
    run = re.findall(r"started run (\d+)", cluster.output("endpoint"))[0]
    cluster.call(f"flwr stop {run} vfl", cluster.folder)
    stopped = time.monotonic()
    cluster.wait_until(lambda: not listens(cluster.ports["endpoint"]), LINK)
    print(f"The port closed {time.monotonic() - stopped:.0f} s after flwr stop. The run's log:")
    print(cluster.output("endpoint"))


def _kill_and_restart(cluster: Cluster, began: float, after: float) -> tuple[float, float]:
    """Return when the party was killed, and when the SuperLink let it in again."""
    time.sleep(after)
    cluster.kill(VICTIM)
    cluster.kill(f"{VICTIM}-serve")
    killed = time.monotonic() - began
    cluster.rejoin(VICTIM, serve=True)
    return killed, time.monotonic() - began


def _report(answers: list[_Answer], simulated: Job, killed: float, joined: float) -> None:
    answered = [(answer, answer.row) for answer in answers if answer.row is not None]
    files = {name: party.data for name, party in simulated.parties.items()}
    wrong, patterns = 0, Counter(row["missing"] for _, row in answered)
    print_row(["missing", "requests", "first at second", "last", "median s", "longest s"])
    for missing, count in patterns.items():
        group = [(answer, row) for answer, row in answered if row["missing"] == missing]
        ids, absent = sorted({answer.id for answer, _ in group}), missing.split("|")
        frame = predict(simulated.out, files, rows=ids, without=[p for p in absent if p])
        expected = dict(zip(frame["id"], frame["probability"], strict=True))
        wrong += sum(
            row["id"] != answer.id or abs(row["probability"] - expected[answer.id]) > _TOLERANCE
            for answer, row in group
        )
        starts, times = [a.began for a, _ in group], [a.seconds for a, _ in group]
        figures = min(starts), max(starts), np.median(times), max(times)
        print_row([missing or "nobody", count, *(f"{figure:.1f}" for figure in figures)])
    print(f"'{VICTIM}' was killed at {killed:.0f} s, and joined again at {joined:.0f} s.")
    print(f"{len(answers):,} requests, {len(answers) - len(answered)} lost, {wrong} wrong.")
