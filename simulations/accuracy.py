"""Test scores, exchanges and time of default trainings, with and without the defence."""

from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import get_scorer

from flwr_vfl import Job
from flwr_vfl.data.labels.splitting import TEST, TRAIN
from flwr_vfl.models.task import HEADLINES
from flwr_vfl.simulation.job import rows_of
from simulations.federations import TARGETS, arguments, federation, print_row, trained

_TABLES = ("credit", "bank", "housing")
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
    metric = HEADLINES[runs["none"][0]["task"]]
    scores = (mean(run["test"][metric] for run in runs[defense]) for defense in ("none", "rvfr"))
    exchanges = max(run["exchanges"] for run in (*runs["none"], *runs["rvfr"]))
    times = (mean(run[clock] for run in runs["rvfr"]) for clock in ("seconds", "cpu_seconds"))
    trees = f"{mean(pooled_trees(data, name, s) for s in seeds):.4f}" if name in _TABLES else ""
    print_row([name, metric, trees, *(f"{s:.4f}" for s in scores), exchanges, *map(round, times)])


def pooled_trees(data: Path, name: str, seed: int) -> float:
    """Return the test score of boosted trees that see all columns, on the split of `seed`."""
    keys = federation(data, name)
    job = Job.parse(keys | {"out": data, "seed": seed}, name)
    rows = rows_of(job)
    tables = (pd.read_csv(file, dtype={"id": str}) for file in keys["parties"].values())
    columns = pd.get_dummies(
        pd.concat([t.set_index("id").reindex(rows.ids) for t in tables], axis=1)
    )
    train, test = ((rows.split == part).numpy() for part in (TRAIN, TEST))
    targets = rows.targets.squeeze().numpy()
    kind = (
        HistGradientBoostingRegressor if rows.task.is_regression else HistGradientBoostingClassifier
    )
    trees = kind(random_state=seed).fit(columns[train], targets[train])
    scorer = get_scorer("r2" if rows.task.is_regression else "roc_auc")
    return float(scorer(trees, columns[test], targets[test]))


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
    print_row(
        ["data", "metric", "pooled trees", "none", "default", "exchanges", "seconds", "CPU seconds"]
    )
    for name in options.only:
        full_overlap(options.data, options.work, name, options.seeds)
    if "credit" in options.only:
        partial_overlap(options.data, options.work)


if __name__ == "__main__":
    main()
