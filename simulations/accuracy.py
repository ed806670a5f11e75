"""Test scores, exchanges and time of default trainings."""

import resource
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import get_scorer

from flwr_vfl import Job
from flwr_vfl.data.labels.splitting import TEST, TRAIN
from flwr_vfl.models.task import HEADLINES
from flwr_vfl.simulation.job import rows_of, strategy_of
from flwr_vfl.simulation.parties import local_grid, party_node
from simulations.federations import TARGETS, arguments, federation, print_row, trained

_TABLES = ("credit", "bank", "housing")
_SHARE = 0.3


def full_overlap(keys: dict[str, Any], out: Path, seeds: list[int]) -> None:
    """Print one federation's scores and their mean, its most exchanges and its mean CPU time."""
    runs = [trained(out.with_name(f"{out.name}-{seed}"), keys, seed=seed) for seed in seeds]
    metric = HEADLINES[runs[0]["task"]]
    scores = [run["test"][metric] for run in runs]
    is_table = out.name.partition("-")[0] in _TABLES
    trees = f"{mean(pooled_trees(keys, seed) for seed in seeds):.4f}" if is_table else ""
    costs = max(run["exchanges"] for run in runs), round(mean(run["cpu_seconds"] for run in runs))
    by_seed = ", ".join(f"{score:.4f}" for score in scores)
    print_row([out.name, metric, trees, f"{mean(scores):.4f}", by_seed, *costs])


def encrypted(keys: dict[str, Any], name: str, seed: int) -> None:
    """Print the cost of a training that really encrypts, with ids matched in the clear."""

    def cpu_seconds() -> float:
        sides = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(side.ru_utime + side.ru_stime for side in sides)

    with tempfile.TemporaryDirectory() as out:
        job, began = Job.parse(keys | {"out": out, "seed": seed}, name), cpu_seconds()
        strategy = strategy_of(job)
        strategy.settings = strategy.settings.simulated(encrypts=True)
        strategy.start(local_grid([party_node(job, n, resident=True) for n in job.names]))
    metrics, seconds = strategy.metrics, cpu_seconds() - began
    score = metrics["test"][HEADLINES[metrics["task"]]]
    print_row([name, f"{score:.4f}", round(metrics["bytes"] / 1e6), round(seconds)])


def pooled_trees(keys: dict[str, Any], seed: int) -> float:
    """Return the test score of boosted trees that see all columns, on the split of `seed`."""
    job = Job.parse(keys | {"out": ".", "seed": seed}, "the benchmark")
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
    parser = arguments(__doc__, list(TARGETS))
    parser.add_argument("--encrypted", action="store_true", help="time the first seed, encrypting")
    parser.add_argument("--sample", type=int, help="train on this many rows, and test on the rest")
    parser.add_argument("--schedule", default="one-shot")
    parser.add_argument("--partial", action="store_true", help="only credit, with little overlap")
    options = parser.parse_args()
    if options.partial:
        return partial_overlap(options.data, options.work)
    headers = ["metric", "pooled trees", "mean", "by seed", "exchanges"]
    print_row(["data", *(["score", "MB"] if options.encrypted else headers), "CPU seconds"])
    for name in options.only:
        keys = federation(options.data, name) | {"schedule": options.schedule}
        if options.sample:
            share = options.sample / len(pd.read_csv(keys["labels"]))
            keys |= {"validation_share": share / 8, "test_share": 1 - share}
        if options.encrypted:
            encrypted(keys, name, options.seeds[0])
        else:
            # Other benchmarks find the default's models under this name.
            variant = "rvfr" if options.schedule == "one-shot" else options.schedule
            sample = f"{options.sample}-" if options.sample else ""
            out = options.work / f"{name}-{sample}{variant}"
            full_overlap(keys, out, options.seeds)
    return None


if __name__ == "__main__":
    main()
