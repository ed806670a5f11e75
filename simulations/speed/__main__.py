"""Time a whole undefended training by the epoch schedule, and pooled PyTorch up to a goal.

Each is a process of its own, so its time includes its imports and reading the files. flwr_vfl does
not stop at the goal: it trains to its own stopping point, and then scores and stores the model.
"""

import argparse
import json
import math
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from simulations.federations import print_row

_HEADERS = [
    "seed",
    "validation accuracy",
    "pooled",
    "seconds",
    "pooled",
    "ratio",
    "CPU seconds",
    "pooled",
    "ratio",
]


class _Run(NamedTuple):
    output: str
    seconds: float
    cpu_seconds: float


def _run(*arguments: object) -> _Run:
    def clocks() -> np.ndarray:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return np.array([time.monotonic(), usage.ru_utime + usage.ru_stime])

    began = clocks()
    output = subprocess.check_output([sys.executable, *map(str, arguments)], text=True)
    return _Run(output, *(clocks() - began))


def _write_split(source: Path, file: Path, seed: int) -> None:
    """Split the rows as a default training would: 70%, 10% and 20%."""
    labels = pd.read_csv(source, dtype={"id": str})
    place = np.random.default_rng(seed).permutation(len(labels)) / len(labels)
    labels["split"] = np.select([place < 0.7, place < 0.8], ["train", "validation"], "test")
    labels.to_csv(file, index=False)


def measure(data: Path, folder: Path, goal: float, seed: int) -> list[object]:
    """Run both on the same split, and return one row of the table."""
    labels, parties = folder / "labels.csv", sorted(data.glob("*.npz"))
    _write_split(data / "labels.csv", labels, seed)
    flags = ["--set=schedule=epoch", "--defense=none", "--device=cpu", f"--seed={seed}"]
    flags += [f"--labels={labels}", "--target=label", "--split-column=split"]
    flags += [f"--out={folder / 'model'}", *(f"--party={file}" for file in parties)]
    ours = _run("-m", "flwr_vfl.cli", "train", *flags)
    baseline = Path(__file__).with_name("pooled.py")
    pooled = _run(baseline, labels, *parties, f"--goal={goal}", f"--seed={seed}")
    metrics = json.loads((folder / "model" / "metrics.json").read_text())
    accuracies = metrics["validation"]["accuracy"], float(pooled.output)
    cells: list[object] = [seed, *(f"{accuracy:.4f}" for accuracy in accuracies)]
    for own, other in (ours.seconds, pooled.seconds), (ours.cpu_seconds, pooled.cpu_seconds):
        ratio = own / other if min(accuracies) >= goal else math.nan
        cells += [f"{own:.1f}", f"{other:.1f}", f"{ratio:.2f}"]
    return cells


def main(arguments: list[str] | None = None) -> None:
    """Run the benchmark, and print its table. A ratio is NaN if either side misses the goal."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with labels.csv and an .npz per party")
    parser.add_argument("--goal", type=float, default=0.975, help="the validation accuracy")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args(arguments)
    if not (options.data / "labels.csv").is_file() or not any(options.data.glob("*.npz")):
        parser.error(f"{options.data} does not hold labels.csv and an .npz file per party")

    print_row(_HEADERS)
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            print_row(measure(options.data, Path(folder), options.goal, seed))


if __name__ == "__main__":
    main()
