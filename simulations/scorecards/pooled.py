"""A federation's columns in one place, split as a training with the same seed splits them."""

from dataclasses import dataclass
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import r2_score, roc_auc_score

from flwr_vfl import Job
from flwr_vfl.data.labels.splitting import TEST, TRAIN, VALIDATION
from flwr_vfl.simulation.job import rows_of
from simulations.federations import federation


@dataclass
class Pooled:
    """Each party's columns for the labelled rows, with NaN where it lacks the row."""

    tables: list[pd.DataFrame]
    targets: np.ndarray
    split: np.ndarray
    is_regression: bool

    def score(self, predicted: np.ndarray) -> float:
        """Return the AUC or R² of predictions for the test rows."""
        measure = r2_score if self.is_regression else roc_auc_score
        return float(measure(self.targets[self.split == TEST], predicted))


def pool(data: Path, name: str, seed: int) -> Pooled:
    """Read one federation. Text columns become categories."""
    keys = federation(data, name)
    rows, tables = rows_of(Job.parse(keys | {"out": data, "seed": seed}, name)), []
    for file in keys["parties"].values():
        table = pd.read_csv(file, dtype={"id": str}).set_index("id").reindex(rows.ids)
        texts = table.select_dtypes(exclude="number")
        tables.append(table.astype(dict.fromkeys(texts, "category")))
    targets = rows.targets.squeeze().numpy()
    return Pooled(tables, targets, rows.split.numpy(), rows.task.is_regression)


def pooled_lightgbm(pooled: Pooled, *, stops_early: bool = False) -> float:
    """Return the test score of LightGBM's defaults: 100 trees, or as many as validation favours."""
    table, split = pd.concat(pooled.tables, axis=1), pooled.split
    train, validation = (
        lightgbm.Dataset(table[split == part], pooled.targets[split == part])
        for part in (TRAIN, VALIDATION)
    )
    settings = {"objective": "l2" if pooled.is_regression else "binary", "verbosity": -1}
    stop = [lightgbm.early_stopping(30, verbose=False)] if stops_early else []
    trees = lightgbm.train(
        settings, train, 2000 if stops_early else 100, [validation], callbacks=[*stop]
    )
    return pooled.score(np.asarray(trees.predict(table[split == TEST])))
