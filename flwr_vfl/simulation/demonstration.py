"""The demo: one federation trained with and without RVFR, and one lie told to both."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from flwr_vfl.attacks.lies import Swap
from flwr_vfl.clients.settings import Party
from flwr_vfl.data.labels.splitting import split_by_id
from flwr_vfl.data.writing import csv_bytes
from flwr_vfl.errors import InputError
from flwr_vfl.simulation.digits import digits_job
from flwr_vfl.simulation.prediction import predict
from flwr_vfl.simulation.training import train
from flwr_vfl.store import storage

LIAR = "ne"
_KNOWN_ROWS = 10


@dataclass
class Result:
    """Test accuracy with and without the liar, and the share of rows on which it was named."""

    honest: float
    attacked: float
    named: float
    exchanges: int
    epsilon: float
    bits_per_row: float


def demonstrate(out: Path) -> dict[str, Result]:
    """Write the digits into ``out/data``, and return the results of both models."""
    if taken := [name for name in ("data", "none", "rvfr") if (out / name).exists()]:
        raise InputError(f"{out} already holds '{taken[0]}'. Choose another folder, or remove it.")
    job, folder = digits_job(), out / "data"
    labels: pd.DataFrame = job["labels"]
    parts = split_by_id(labels["id"].astype(str).tolist(), 0.1, 0.2, b"demo")
    labels["split"] = np.array(["train", "validation", "test"])[parts]
    storage.write_bytes(folder / "labels.csv", csv_bytes(labels), private=False)
    files = {name: folder / f"{name}.npz" for name in job["parties"]}
    for name, (ids, images) in job["parties"].items():
        np.savez(files[name], id=ids, x=images)
    known = labels.query("split == 'train' and digit == 0")["id"].tolist()[:_KNOWN_ROWS]
    liar = Party.model_validate({"data": files[LIAR], "hooks": [Swap(known=known, factor=10)]})
    test = (labels["split"] == "test").to_numpy()
    truth, results = labels["digit"][test].astype(str), {}
    for title, defense in (("undefended", "none"), ("RVFR", "rvfr")):
        metrics = train(
            labels=folder / "labels.csv",
            target="digit",
            parties=files,
            out=out / defense,
            defense=defense,
            split_column="split",
            seed=0,
        )
        told = predict(out / defense, {**files, LIAR: liar}, rows=labels[["id"]])[test]
        results[title] = Result(
            honest=metrics["test"]["accuracy"],
            attacked=float((told["prediction"] == truth).mean()),
            named=float(told["suspects"].str.split("|").map(lambda names: LIAR in names).mean()),
            exchanges=metrics["exchanges"],
            epsilon=metrics["privacy"]["gradient_epsilon"],
            bits_per_row=max(p["bits_per_row"] for p in metrics["privacy"]["parties"].values()),
        )
    return results
