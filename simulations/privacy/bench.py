"""What an experiment runs on, and where it keeps results so that it can be resumed."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from flwr_vfl import storage
from flwr_vfl.devices import DeviceName
from flwr_vfl.errors import InputError
from flwr_vfl.jobs.digits import digits_job

Figures = dict[str, Any]

IMAGE_SETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}


@dataclass(frozen=True)
class Images:
    """A set of images whose first `known` rows are its published training rows."""

    pixels: np.ndarray
    classes: np.ndarray
    known: int


@dataclass
class Bench:
    """One experiment's surroundings.

    Attributes
    ----------
    data : Path, optional
        The folder with the data. Without one, it is scikit-learn's digits.
    seeds : int
        How many seeds to run, counted from 0.
    """

    out: Path
    data: Path | None = None
    seeds: int = 1
    device: DeviceName = "auto"

    def cell(self, name: str, measure: Callable[..., Figures], *arguments: Any) -> Figures:
        """Return and print ``measure(*arguments)``, unless an earlier run has saved it."""
        path = self.out / f"{name}.json"
        if not path.exists():
            storage.save_json(path, "result", measure(*arguments))
        figures = storage.load_json(path, "result")
        print(name, json.dumps(_rounded(figures)), flush=True)
        return figures

    @property
    def name(self) -> str:
        """What results call the federation in `data`."""
        return "digits" if self.data is None else self.data.resolve().name

    @cached_property
    def federation(self) -> dict[str, Any]:
        """A job's keys: ``labels.csv`` with the id and the target, and one other file a party."""
        if self.data is None:
            return digits_job()
        labels = self.data / "labels.csv"
        if not labels.is_file():
            raise InputError(f"{self.data} has no labels.csv. Name a folder with a federation.")
        files = [path for path in self.data.iterdir() if path.suffix in (".csv", ".npz")]
        return {
            "labels": labels,
            "target": pd.read_csv(labels, nrows=0).columns[1],
            "parties": {path.stem: path for path in sorted(files) if path != labels},
        }

    def images(self, name: str) -> Images:
        """Return the digits, or ``NAME.npz`` in `data`, or else what torchvision keeps there."""
        if name == "digits":
            from sklearn.datasets import load_digits

            digits = load_digits()
            return Images(digits.images, digits.target, 1500)
        if self.data is None:
            raise InputError(f"Name the folder for {name} with --data.")
        if (path := self.data / f"{name}.npz").exists():
            with np.load(path) as file:
                parts = [(file[f"x_{part}"], file[f"y_{part}"]) for part in ("train", "test")]
        else:
            from torchvision import datasets

            kind = getattr(datasets, IMAGE_SETS[name])
            sets = [kind(self.data, train=train, download=True) for train in (True, False)]
            parts = [(np.asarray(part.data), np.asarray(part.targets)) for part in sets]
        pixels, classes = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        return Images(pixels, classes.astype(np.int64), len(parts[0][0]))


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(entry) for key, entry in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value
