"""Test scores, exchanges and time of default trainings, with and without the defence."""

from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd

from simulations.federations import TARGETS, arguments, federation, print_row, trained

_HEADLINES = ("auc", "r2", "accuracy")
_SHARE = 0.3


def full_overlap(data: Path, work: Path, name: str, seeds: list[int]) -> None:
    """Print one federation's mean scores, its most exchanges and the default's mean times."""
    runs = {
        defense: [
            trained(work / f"{name}-{defense}-{s}", federation(data, name), defense=defense, seed=s)
            for s in seeds
        ]
        for defense in ("rvfr", "none")
    }
    metric = next(metric for metric in _HEADLINES if metric in runs["none"][0]["test"])
    scores = (mean(run["test"][metric] for run in runs[defense]) for defense in ("none", "rvfr"))
    exchanges = max(run["exchanges"] for run in (*runs["none"], *runs["rvfr"]))
    times = (mean(run[clock] for run in runs["rvfr"]) for clock in ("seconds", "cpu_seconds"))
    print_row([name, metric, *(f"{s:.4f}" for s in scores), exchanges, *map(round, times)])


def partial_overlap(data: Path, work: Path) -> None:
    """Cut each of credit's parties to its own random rows, and print the AUC by who is present."""
    keys, generator = federation(data, "credit"), np.random.default_rng(0)
    keys["parties"] = {
        name: pd.read_csv(file, dtype={"id": str}).sample(frac=_SHARE, random_state=generator)
        for name, file in keys["parties"].items()
    }
    metrics = trained(work / "credit-partial", keys, seed=0)
    print_row(["parties present", "test rows", "AUC"])
    print_row(["any", metrics["split"]["test"], f"{metrics['test']['auc']:.3f}"])
    for group in metrics["by_presence"]:
        print_row([", ".join(group["present"]), group["rows"], f"{group.get('auc', np.nan):.3f}"])


def main() -> None:
    """Run the benchmark."""
    options = arguments(__doc__, list(TARGETS)).parse_args()
    print_row(["data", "metric", "none", "default", "exchanges", "seconds", "CPU seconds"])
    for name in options.only:
        full_overlap(options.data, options.work, name, options.seeds)
    if "credit" in options.only:
        partial_overlap(options.data, options.work)


if __name__ == "__main__":
    main()
