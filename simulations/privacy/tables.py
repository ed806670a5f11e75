"""What leaks each way under the epoch schedule on credit, with and without the protections."""

import sys
from statistics import fmean
from typing import Any

import numpy as np

from flwr_vfl.audit.privacy.cases import job_case
from flwr_vfl.audit.privacy.labels import infer_labels
from flwr_vfl.audit.privacy.passive import known_pairs
from flwr_vfl.audit.privacy.replay import Replay, replay
from flwr_vfl.clients.settings import PRESETS
from simulations.federations import federation, trained
from simulations.privacy.bench import Bench, Figures, print_table
from simulations.privacy.leaks import KNOWN_ROWS

_PROTECTIONS: dict[str, dict[str, Any]] = {
    "off": {},
    "epsilon-1": {"label_epsilon": 1.0},
    "epsilon-1-shared-head": {"label_epsilon": 1.0, "defense": "none"},
}


def presets(bench: Bench) -> None:
    """Print each preset's AUC, and what known pairs recover of each column."""

    def measure(preset: str, seed: int) -> Figures:
        copy = _train(bench, preset, {}, seed)
        figures = {"test AUC": copy.test["auc"]}
        for name, capture in copy.captures.items():
            leak = known_pairs(capture, KNOWN_ROWS, bench.device)
            figures[f"{name}: identified"] = leak.identified
            figures[f"{name}: mean column"] = fmean(leak.columns.values())
            figures |= {f"{name}: {column}": share for column, share in leak.columns.items()}
        return figures

    runs = {preset: bench.mean(f"table-presets/{preset}", measure, preset) for preset in PRESETS}
    print_table("credit", {key: {p: run[key] for p, run in runs.items()} for key in runs["off"]})


def labels(bench: Bench) -> None:
    """Print the model's AUC, and the AUC with which each party infers the training labels."""

    def measure(keys: dict[str, Any], seed: int) -> Figures:
        copy = _train(bench, "off", keys, seed)
        return {"model: test AUC": copy.test["auc"]} | {
            f"{name}: {attack}": score
            for name, capture in copy.captures.items()
            for attack, score in infer_labels(
                capture, keys.get("label_epsilon"), bench.device
            ).items()
        }

    runs = {name: bench.mean(f"labels/{name}", measure, k) for name, k in _PROTECTIONS.items()}
    rows = {
        key: {n: run[key] for n, run in runs.items() if key in run} for key in runs["epsilon-1"]
    }
    print_table("credit", rows)


def _train(bench: Bench, preset: str, keys: dict[str, Any], seed: int) -> Replay:
    """Train on a split that depends on the seed alone, so that variants share their test rows."""
    folder = bench.work / "credit-epoch-0"
    trained(folder, federation(bench.data, "credit"), schedule="epoch", seed=0)
    case = job_case(folder, bench.device, most_rows=sys.maxsize)
    frame, parts = case.keys["labels"], ["train", "validation", "test"]
    split = np.random.default_rng(seed).choice(parts, len(frame), p=[0.7, 0.1, 0.2])
    given = {"labels": frame.assign(part=split), "split_column": "part", "seed": seed}
    given |= {"schedule": "epoch"}
    subjects = [subject.changed(privacy=preset) for subject in case.subjects]
    return replay(subjects, case.keys | given | {"defense": "rvfr", "hooks": []} | keys)
