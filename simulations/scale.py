"""Time and peak memory of ``flwr-vfl train``, on generated CSV files."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

_FACTORS = 8
_COLUMNS_PER_CATEGORY = 10
_WORDS = np.array(["north", "east", "south", "west"])
_HELD = 0.99
_BLOCK = 20_000


class Size(NamedTuple):
    """The shape of a generated job. `columns` are each party's, and a tenth are categories."""

    rows: int
    parties: int
    columns: int = 50
    classes: int = 2


def _size(text: str) -> Size:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,3}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not ROWSxPARTIES[xCOLUMNS[xCLASSES]]")
    return Size(*map(int, text.split("x")))


def write_federation(folder: Path, size: Size) -> list[Path]:
    """Write ``labels.csv`` and return the parties' files: noisy views of a few hidden factors.

    Each party has its own order of rows, and lacks its own 1% of them.
    """
    generator = np.random.default_rng(0)
    factors = generator.normal(size=(size.rows, _FACTORS))
    labels = {"id": _ids(np.arange(size.rows)), "y": _classes(factors, size.classes, generator)}
    pyarrow.csv.write_csv(pa.table(labels), folder / "labels.csv")
    files = [folder / f"party-{number}.csv" for number in range(1, size.parties + 1)]
    for number, file in enumerate(files, 1):
        blocks = _view(factors, size.columns, np.random.default_rng(number))
        first = next(blocks)
        with pyarrow.csv.CSVWriter(file, first.schema) as writer:
            writer.write(first)
            for block in blocks:
                writer.write(block)
    return files


def _classes(factors: np.ndarray, classes: int, generator: np.random.Generator) -> np.ndarray:
    if classes == 2:
        logits = 2 * factors[:, 0] * factors[:, 1] + factors[:, 2:].sum(1)
        return np.asarray(logits > generator.logistic(size=len(factors)), int)
    logits = factors @ generator.normal(size=(_FACTORS, classes))
    return np.asarray((logits + generator.gumbel(size=logits.shape)).argmax(1))


def _view(factors: np.ndarray, width: int, generator: np.random.Generator) -> Iterator[pa.Table]:
    # In blocks, because a child's peak memory is never reported as less than its parent's.
    mixing = generator.normal(size=(_FACTORS, width))
    numbers = width - width // _COLUMNS_PER_CATEGORY
    order = generator.permutation(len(factors))[: round(_HELD * len(factors))]
    for start in range(0, len(order), _BLOCK):
        rows = order[start : start + _BLOCK]
        values = (factors[rows] @ mixing + generator.normal(0, 6, (len(rows), width))).T
        columns = [*values[:numbers].round(4), *_WORDS[np.digitize(values[numbers:], [-4, 0, 4])]]
        yield pa.table({"id": _ids(rows)} | {f"x{i}": cells for i, cells in enumerate(columns)})


def _ids(rows: np.ndarray) -> list[str]:
    return [f"{row:08d}" for row in rows.tolist()]


def measure(folder: Path, size: Size, options: list[str]) -> list[object]:
    """Train with these `options` in a process of its own, and return one row of the table."""
    command = [sys.executable, "-m", "flwr_vfl.cli", "train", "--target=y", "--seed=0"]
    command += [f"--party={file}" for file in write_federation(folder, size)]
    command += [f"--labels={folder / 'labels.csv'}", f"--out={folder / 'model'}"]
    command += options
    command += ["--task=multiclass"] * (size.classes > 2)
    began = time.monotonic()
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - began
    if status:
        raise SystemExit(f"The training of {size} failed.")
    metrics = json.loads((folder / "model" / "metrics.json").read_text())
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [
        *(f"{count:,}" for count in size),
        f"{metrics['test']['auc' if size.classes == 2 else 'accuracy']:.3f}",
        metrics["exchanges"],
        f"{metrics['bytes'] / 1e6:,.0f}",
        round(seconds),
        round(usage.ru_utime + usage.ru_stime),
        f"{peak / 1e9:.2f}",
    ]


def main(arguments: list[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sizes",
        nargs="*",
        type=_size,
        default=[Size(100_000, 4), Size(1_000_000, 4), Size(10_000, 32)],
        metavar="ROWSxPARTIES[xCOLUMNS[xCLASSES]]",
        help="50 columns for each party and 2 classes, unless given",
    )
    parser.add_argument("--scorecard", action="store_true", help="in place of the default model")
    parser.add_argument("--schedule", help="in place of the default schedule")
    given = parser.parse_args(arguments)
    options = ["--scorecard"] * given.scorecard
    options += [f"--set=schedule={given.schedule}"] if given.schedule else []
    print(
        "| rows | parties | columns | classes | AUC, or accuracy with more than 2 classes"
        " | exchanges | MB sent | seconds | CPU seconds | peak GB |"
    )
    for size in given.sizes:
        with tempfile.TemporaryDirectory() as folder:
            cells = measure(Path(folder), size, options)
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
