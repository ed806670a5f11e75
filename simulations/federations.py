"""The benchmark federations in a data folder, and trainings of them that are done only once.

``docs/results.md`` says where the data comes from and how it is cut.
"""

import argparse
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from flwr_vfl import train
from flwr_vfl.store import storage

TARGETS = {
    "credit": "default",
    "bank": "y",
    "housing": "median_house_value",
    "mnist4": "label",
    "fashion4": "label",
    "mfeat6": "label",
    "breast": "y",
    "motor": "motor_speed",
}


def federation(data: Path, name: str) -> dict[str, Any]:
    """Return the ``labels``, ``target`` and ``parties`` of one federation."""
    if name in ("breast", "motor"):
        hosts = sorted((data / "fate").glob(f"{name}_hetero_host*.csv"))
        return {
            "labels": data / "fate" / f"{name}_hetero_guest.csv",
            "target": TARGETS[name],
            "id": "idx" if name == "motor" else "id",
            "parties": {file.stem.rpartition("hetero_")[2]: file for file in hosts},
        }
    files = sorted(file for file in (data / name).iterdir() if file.stem != "labels")
    parties = {file.stem: file for file in files}
    return {"labels": data / name / "labels.csv", "target": TARGETS[name], "parties": parties}


def trained(out: Path, keys: dict[str, Any], **settings: Any) -> dict[str, Any]:
    """Return the metrics of the model in `out`, training it first if there is none."""
    if not (out / "metrics.json").exists():
        began = time.process_time()
        metrics = train(out=out, **keys | settings)
        metrics["cpu_seconds"] = time.process_time() - began
        storage.save_json(out / "metrics.json", "metrics", metrics)
    return storage.load_json(out / "metrics.json", "metrics")


def arguments(description: str | None, names: Sequence[str]) -> argparse.ArgumentParser:
    """Return a parser with the options that the benchmarks on these federations share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder with one folder per federation")
    parser.add_argument("--work", type=Path, default=Path("runs"), help="keeps trained models")
    parser.add_argument("--only", nargs="+", default=names, choices=names)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    return parser


def print_row(cells: Iterable[object]) -> None:
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
