"""Train and predict credit with four parties on real Flower processes, and time each run."""

import argparse
import tempfile
import time
from pathlib import Path

from flwr_vfl import Job
from flwr_vfl.store import storage
from simulations.deployment.descendants import cpu_seconds
from simulations.deployment.launching import deployed, run_or_exit
from simulations.federations import federation, print_row

_RUNS = {
    "training": "train",
    "first batch": "predict",
    "second batch, the same ids": "predict",
    "second batch, new ids": "predict",
}


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with one folder per federation")
    parser.add_argument("--serve", action="store_true", help="answer with flwr-vfl serve")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scorecard", action="store_true")
    parser.add_argument("--rounds", type=int, help="fewer, to time only the batches")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        keys = federation(options.data, "credit") | {"out": folder, "seed": options.seed}
        keys |= {"scorecard": True} if options.scorecard else {}
        keys |= {"rounds": options.rounds} if options.rounds else {}
        job = Job.parse(keys, "credit")
        with deployed(job, job.names if options.serve else ()) as cluster:
            print_row(["run", "seconds", "CPU seconds"])
            for name, action in _RUNS.items():
                if "new ids" in name:
                    # Without the keys that earlier batches left, every id is new.
                    for keys_file in cluster.holder.glob("store/tables/**/*.keys.safetensors"):
                        keys_file.unlink()
                began, used = time.monotonic(), cpu_seconds(cluster)
                run_or_exit(cluster, action=action)
                spent = time.monotonic() - began, cpu_seconds(cluster) - used
                print_row([name, *map(round, spent)])
            path = cluster.holder / "store" / "models" / "default" / "metrics.json"
            metrics = storage.load_json(path, "metrics")
    auc, megabytes = metrics["test"]["auc"], metrics["bytes"] / 1e6
    print(f"AUC {auc:.4f} in {metrics['exchanges']} exchanges and {megabytes:.1f} MB")


if __name__ == "__main__":
    main()
