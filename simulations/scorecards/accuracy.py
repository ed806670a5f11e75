"""Scores and costs of scorecards, beside trees that see all columns."""

import importlib.util
from statistics import mean
from typing import Any

import numpy as np

from flwr_vfl.models.task import HEADLINES
from flwr_vfl.store import storage
from simulations.federations import print_row
from simulations.robustness.bench import Bench
from simulations.scorecards.federated_xgboost import federated_xgboost
from simulations.scorecards.pooled import pool, pooled_lightgbm

_TABLES = ("credit", "bank", "housing")
_VARIANTS: dict[str, dict[str, Any]] = {
    "scorecard": {},
    "clear-gradient": {"gradient_epsilon": "off"},
}
_COSTS = ("exchanges", "MB", "CPU seconds")


def accuracy(bench: Bench) -> None:
    """Against pooled LightGBM on the same rows."""
    print_row(["data", "model", "AUC or R²", *_COSTS])
    for name in _TABLES:
        pooled = [pool(bench.data, name, seed) for seed in bench.seeds]
        for title, early in (("pooled LightGBM", False), ("with early stopping", True)):
            score = mean(pooled_lightgbm(rows, stops_early=early) for rows in pooled)
            print_row([name, title, f"{score:.4f}"])
        for variant in _VARIANTS:
            print_row([name, variant, *_cells(bench, name, variant)])


def federated(bench: Bench) -> None:
    """Against XGBoost's vertical federated mode on credit."""
    if not importlib.util.find_spec("xgboost"):
        print("Left out, because XGBoost is not installed.")
        return
    print_row(["model", "AUC", *_COSTS])
    runs = [federated_xgboost(pool(bench.data, "credit", seed)) for seed in bench.seeds]
    score, seconds, sent = np.mean(runs, axis=0)
    print_row(["XGBoost", f"{score:.4f}", "", f"{sent / 1e6:.1f}", f"{seconds:.1f}"])
    for variant in _VARIANTS:
        print_row([variant, *_cells(bench, "credit", variant)])


def _cells(bench: Bench, name: str, variant: str) -> list[object]:
    """Return the mean score, the most exchanges, and the mean MB and CPU seconds."""
    folders = (
        bench.folder(name, variant, seed, scorecard=True, **_VARIANTS[variant])
        for seed in bench.seeds
    )
    runs = [storage.load_json(folder / "metrics.json", "metrics") for folder in folders]
    return [
        f"{mean(run['test'][HEADLINES[run['task']]] for run in runs):.4f}",
        max(run["exchanges"] for run in runs),
        f"{mean(run['bytes'] for run in runs) / 1e6:.1f}",
        f"{mean(run['cpu_seconds'] for run in runs):.1f}",
    ]
