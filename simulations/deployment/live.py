"""Score credit live on real Flower processes with ``flwr-vfl serve``, and time the calls."""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

from flwr_vfl import Job, predict
from flwr_vfl.settings import read_toml
from simulations.deployment import live_timing
from simulations.deployment.cluster import Cluster
from simulations.deployment.launching import deployed
from simulations.federations import federation, print_row, trained

_LARGE_PARTY = "bureau"
_IN_PROCESS_CALLS = 50


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with one folder per federation")
    parser.add_argument("--work", type=Path, default=Path("runs"), help="keeps the trained model")
    parser.add_argument("--calls", type=int, default=100, help="of each kind")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the large party")
    options = parser.parse_args()
    keys = federation(options.data.absolute(), "credit")
    simulated = Job.parse(keys | {"out": options.work / "credit-rvfr-0"}, "credit")
    trained(simulated.out, keys, seed=0)
    files = [keys["labels"], *keys["parties"].values()]
    held = [set(pd.read_csv(file, dtype=str)["id"]) for file in files]
    ids = np.random.default_rng(0).permutation(sorted(set.intersection(*held))).tolist()
    with tempfile.TemporaryDirectory() as folder:
        job = Job.parse(keys | {"out": folder, "seed": 0}, "credit")
        with deployed(job, job.names) as cluster:
            _install(simulated, cluster)
            _latency(cluster, job, ids, options.calls, options.rows)
            _one_row_in_process(simulated, ids[:_IN_PROCESS_CALLS])


def _install(simulated: Job, cluster: Cluster) -> None:
    """Give each side its store from the simulation."""
    sides = {"server": "label-holder"} | {f"parties/{n}": f"parties/{n}" for n in simulated.names}
    for source, side in sides.items():
        shutil.copytree(simulated.out / source, cluster.folder / side / "store", dirs_exist_ok=True)


def _latency(cluster: Cluster, job: Job, ids: list[str], calls: int, rows: int) -> None:
    for name in job.names:
        keys = read_toml(path := cluster.folder / "parties" / name / "party.toml")
        file = keys["data"]["train"]
        if name == _LARGE_PARTY:
            real = pd.read_csv(file, dtype=str)
            copies = real.sample(rows - len(real), replace=True, random_state=0)
            copies["id"] = [f"copy-{number}" for number in range(len(copies))]
            pd.concat([real, copies]).to_csv(file := str(path.with_name("large.csv")), index=False)
        keys["data"]["million"] = file
        path.write_text(tomli_w.dumps(keys))
    (cluster.holder / "plan.json").write_text(json.dumps({"ids": ids, "calls": calls}))
    module = cluster.folder / "app" / "server_app.py"
    usual, root = module.read_text(), Path(__file__).parents[2]
    module.write_text(
        f"import sys\nsys.path.append({str(root)!r})\nimport {live_timing.__name__} as timing\n"
        "app = timing.app\n"
    )
    cluster.submit("run")
    status, output = cluster.finish("run", None)
    if status:
        raise SystemExit(output)
    module.write_text(usual)
    print_row(["call", "times", "median s", "99th percentile s"])
    for kind, seconds in json.loads((cluster.holder / live_timing.RESULT).read_text()).items():
        _print_times(kind, seconds)


def _one_row_in_process(simulated: Job, ids: list[str]) -> None:
    """Time `predict` at its quickest: each party's row is handed to it, so no file is read."""
    frames = {n: pd.read_csv(p.data, dtype={"id": str}) for n, p in simulated.parties.items()}
    seconds = []
    for id_ in ids:
        rows = {name: frame[frame["id"] == id_] for name, frame in frames.items()}
        began = time.perf_counter()
        predict(simulated.out, rows)
        seconds.append(time.perf_counter() - began)
    _print_times("predict of one row, in process", seconds)


def _print_times(kind: str, seconds: list[float]) -> None:
    print_row([kind, len(seconds), *(f"{s:.4f}" for s in np.percentile(seconds, [50, 99]))])


if __name__ == "__main__":
    main()
