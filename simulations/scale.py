"""Time and peak memory of ``flwr-vfl train``, on generated CSV files."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

_FACTORS = 8
_NUMBERS, _CATEGORIES = 45, 5
_WORDS = np.array(["north", "east", "south", "west"])
_HELD = 0.99
_BLOCK = 20_000


def write_federation(folder: Path, rows: int, parties: int) -> list[Path]:
    """Write ``labels.csv`` and return the parties' files: noisy views of a few hidden factors.

    Each party has its own order of rows, and lacks its own 1% of them.
    """
    generator = np.random.default_rng(0)
    factors = generator.normal(size=(rows, _FACTORS))
    logits = 2 * factors[:, 0] * factors[:, 1] + factors[:, 2:].sum(1)
    labels = {"id": _ids(np.arange(rows)), "y": (logits > generator.logistic(size=rows)) * 1}
    pyarrow.csv.write_csv(pa.table(labels), folder / "labels.csv")
    files = [folder / f"party-{number}.csv" for number in range(1, parties + 1)]
    for number, file in enumerate(files, 1):
        blocks = _view(factors, np.random.default_rng(number))
        first = next(blocks)
        with pyarrow.csv.CSVWriter(file, first.schema) as writer:
            writer.write(first)
            for block in blocks:
                writer.write(block)
    return files


def _view(factors: np.ndarray, generator: np.random.Generator) -> Iterator[pa.Table]:
    # In blocks, because a child's peak memory is never reported as less than its parent's.
    mixing = generator.normal(size=(_FACTORS, _NUMBERS + _CATEGORIES))
    order = generator.permutation(len(factors))[: round(_HELD * len(factors))]
    for start in range(0, len(order), _BLOCK):
        rows = order[start : start + _BLOCK]
        values = (factors[rows] @ mixing + generator.normal(0, 6, (len(rows), mixing.shape[1]))).T
        columns = [*values[:_NUMBERS].round(4), *_WORDS[np.digitize(values[_NUMBERS:], [-4, 0, 4])]]
        yield pa.table({"id": _ids(rows)} | {f"x{i}": cells for i, cells in enumerate(columns)})


def _ids(rows: np.ndarray) -> list[str]:
    return [f"{row:08d}" for row in rows.tolist()]


def measure(folder: Path, rows: int, parties: int, scorecard: bool) -> list[object]:
    """Train in a process of its own, and return one row of the table."""
    command = [sys.executable, "-m", "flwr_vfl.cli", "train", "--target=y", "--seed=0"]
    command += [f"--party={file}" for file in write_federation(folder, rows, parties)]
    command += [f"--labels={folder / 'labels.csv'}", f"--out={folder / 'model'}"]
    command += ["--scorecard"] * scorecard
    began = time.monotonic()
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - began
    if status:
        raise SystemExit(f"The training of {rows:,} rows and {parties} parties failed.")
    metrics = json.loads((folder / "model" / "metrics.json").read_text())
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [
        f"{rows:,}",
        parties,
        f"{metrics['test']['auc']:.3f}",
        metrics["exchanges"],
        f"{metrics['bytes'] / 1e6:,.0f}",
        round(seconds),
        round(usage.ru_utime + usage.ru_stime),
        f"{peak / 1e9:.2f}",
    ]


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sizes", nargs="*", default=["100000x4", "1000000x4", "10000x32"], metavar="ROWSxPARTIES"
    )
    parser.add_argument("--scorecard", action="store_true", help="in place of the default model")
    options = parser.parse_args()
    sizes = [map(int, size.split("x")) for size in options.sizes]
    print("| rows | parties | AUC | exchanges | MB sent | seconds | CPU seconds | peak GB |")
    for rows, parties in sizes:
        with tempfile.TemporaryDirectory() as folder:
            cells = measure(Path(folder), rows, parties, options.scorecard)
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
