"""Calibration error, sample weights, and whether the audit tells what a partner is worth.

Every statistic in ``metrics.json`` is also recomputed from `predict`'s output, with scikit-learn
and scipy alone.
"""

import logging
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import ks_2samp
from sklearn import metrics

from flwr_vfl import Job, predict
from flwr_vfl.audit.report import AuditSettings, audit
from flwr_vfl.data.labels.splitting import TEST
from flwr_vfl.log import logger
from flwr_vfl.simulation.job import rows_of
from flwr_vfl.store import storage
from simulations.federations import arguments, federation, print_row, trained

MODELS: dict[str, dict[str, Any]] = {"default": {}, "scorecard": {"scorecard": True}}
_DRAWS = 200


def calibration_error(truth: np.ndarray, chances: np.ndarray) -> float:
    """Return the mean gap between predicted and observed rates, over ten bins of equal width."""
    gaps = pd.Series(chances - truth).groupby(np.minimum(chances * 10, 9).astype(int)).sum()
    return float(gaps.abs().sum() / len(truth))


def recomputed(truth: np.ndarray, chances: np.ndarray) -> dict[str, float]:
    """Return a binary task's statistics, without any of this library's code."""
    return {
        "accuracy": metrics.accuracy_score(truth, chances > 0.5),
        "auc": metrics.roc_auc_score(truth, chances),
        "pr_auc": metrics.average_precision_score(truth, chances),
        "ks": ks_2samp(chances[truth == 0], chances[truth == 1]).statistic,
        "brier": metrics.brier_score_loss(truth, chances),
        "ece": calibration_error(truth, chances),
        "log_loss": metrics.log_loss(truth, chances),
    }


def calibration(keys: dict[str, Any], out: Path, seed: int) -> list[str]:
    """Return the AUC, the calibration error, its share due to chance, and the largest mismatch."""
    reported = trained(out, keys, seed=seed)["test"]
    rows = rows_of(Job.parse(keys | {"out": out, "seed": seed}, out.name))
    is_test = (rows.split == TEST).numpy()
    predicted = predict(out, keys["parties"]).set_index("id")["probability"]
    truth = pd.Series(rows.labels.values[is_test], rows.labels.written_ids[is_test])
    truth = truth[truth.index.isin(predicted.index)]
    chances = predicted[truth.index].to_numpy(np.float64)
    found = recomputed(truth.to_numpy(), chances)
    # Labels that are drawn from the probabilities themselves make them perfectly calibrated.
    drawn = np.random.default_rng(seed).random((_DRAWS, len(chances))) < chances
    floor = np.mean([calibration_error(labels, chances) for labels in drawn])
    mismatch = max(abs(reported[name] - value) for name, value in found.items())
    return [f"{reported['auc']:.3f}", f"{reported['ece']:.4f}", f"{floor:.4f}", f"{mismatch:.0e}"]


def with_worthless_partners(data: Path, own: str, seed: int) -> dict[str, Any]:
    """Return credit with the columns of `own` as the label holder's, their reseller, and noise."""
    keys = federation(data, "credit")
    labels = pd.read_csv(keys["labels"], dtype={"id": str})
    columns = pd.read_csv(keys["parties"].pop(own), dtype={"id": str})
    noise = pd.DataFrame(np.random.default_rng(seed).normal(size=(len(labels), 6)))
    keys["labels"] = labels.merge(columns, on="id")
    keys["parties"] |= {"noise": noise.add_prefix("x").assign(id=labels["id"]), "reseller": columns}
    return keys


def print_partners(keys: dict[str, Any], out: Path, seed: int) -> None:
    """Print the audit's two intervals for the bureau, the noise and the reseller."""
    trained(out, keys, seed=seed)
    began = time.process_time()
    audit(out, AuditSettings(only="performance"))
    seconds = time.process_time() - began
    parties = storage.load_json(out / "audit.json", "audit")["contributions"]["parties"]
    cells = [
        "{:+.4f} to {:+.4f}".format(*parties[party]["intervals"][figure])
        for party in ("bureau", "noise", "reseller")
        for figure in ("gain", "lost_without")
    ]
    print_row([out.name, *cells, f"{seconds:.0f}"])


def print_weights(data: Path, work: Path, settings: dict[str, Any], seed: int) -> None:
    """Print credit's scores with half the defaulters weighted by 2, and with them duplicated."""
    keys, rng = federation(data, "credit") | settings, np.random.default_rng(seed)
    labels = pd.read_csv(keys["labels"], dtype={"id": str})
    labels["part"] = rng.choice(["train", "validation", "test"], len(labels), p=[0.7, 0.1, 0.2])
    doubled = (labels["default"] == 1) & (rng.random(len(labels)) < 0.5)

    def twice(frame: pd.DataFrame) -> pd.DataFrame:
        copies = frame[frame["id"].isin(labels["id"][doubled])]
        return pd.concat([frame, copies.assign(id=copies["id"] + "-copy")])

    parties = {p: twice(pd.read_csv(f, dtype={"id": str})) for p, f in keys["parties"].items()}
    for name, changes in {
        "weighted": {"labels": labels.assign(w=1 + doubled), "weight": "w"},
        "duplicated": {"labels": twice(labels), "parties": parties},
    }.items():
        out = work.with_name(f"{work.name}-{name}")
        scores = trained(out, keys | changes, split_column="part", seed=seed)["test"]
        print_row([out.name, *(f"{scores[key]:.4f}" for key in ("auc", "brier", "ece"))])


def main() -> None:
    """Run the benchmark."""
    parser = arguments(__doc__, ["credit", "bank", "partners", "weights"])
    parser.add_argument("--own", default="profile", choices=["profile", "bills", "payments"])
    given = parser.parse_args()
    logger.setLevel(logging.ERROR)
    runs = [(model, settings, seed) for model, settings in MODELS.items() for seed in given.seeds]
    print_row(["run", "AUC", "calibration error", "by chance alone", "largest mismatch"])
    for name in sorted({*given.only} & {"credit", "bank"}):
        for model, settings, seed in runs:
            out = given.work / f"validation-{name}-{model}-{seed}"
            print_row([out.name, *calibration(federation(given.data, name) | settings, out, seed)])
    if "partners" in given.only:
        print_row(["run", *["bureau", "lost", "noise", "lost", "reseller", "lost", "CPU seconds"]])
        for model, settings, seed in runs:
            keys = with_worthless_partners(given.data, given.own, seed) | settings
            print_partners(keys, given.work / f"partners-{given.own}-{model}-{seed}", seed)
    if "weights" in given.only:
        print_row(["run", "AUC", "Brier score", "calibration error"])
        for model, settings, seed in runs:
            print_weights(given.data, given.work / f"weights-{model}-{seed}", settings, seed)


if __name__ == "__main__":
    main()
