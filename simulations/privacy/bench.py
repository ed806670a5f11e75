"""What an experiment runs on, and where it keeps results so that it can be resumed."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from flwr_vfl.devices import DeviceName
from flwr_vfl.store import storage
from simulations.federations import print_row
from simulations.images import published_images

Figures = dict[str, Any]

IMAGE_SETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}


@dataclass(frozen=True)
class Images:
    """A set of images whose first `known` rows are its published training rows."""

    pixels: np.ndarray
    classes: np.ndarray
    known: int


@dataclass(frozen=True)
class Bench:
    """One experiment's surroundings. `only` names the data sets to run, if not all."""

    data: Path
    work: Path
    seeds: Sequence[int] = (0,)
    device: DeviceName = "auto"
    only: Sequence[str] = ()
    download: bool = False

    def chosen(self, *names: str) -> list[str]:
        """Return those of `names` that are to be run."""
        return [name for name in names if name in self.only or not self.only]

    def path(self, name: str) -> Path:
        """Return where the result `name` is kept."""
        return self.work / "privacy" / name

    def mean(self, name: str, measure: Callable[..., Figures], *arguments: Any) -> Figures:
        """Return the mean over seeds of ``measure(*arguments, seed)``, running each only once."""
        runs = []
        for seed in self.seeds:
            if not (path := self.path(f"{name}-{seed}.json")).exists():
                began = time.process_time()
                figures = measure(*arguments, seed)
                storage.save_json(path, "result", figures | {"cpu_s": time.process_time() - began})
            runs.append(storage.load_json(path, "result"))
        return {key: fmean(run[key] for run in runs) for key in runs[0]}

    def images(self, name: str) -> Images:
        """Return ``NAME/NAME.npz`` in `data`, or else torchvision's copy in ``torchvision``."""
        return _load_images(self.data, name, self.download)


def print_table(title: str, rows: dict[str, Figures]) -> None:
    """Print figures as a Markdown table."""
    columns = list(dict.fromkeys(key for row in rows.values() for key in row))
    print()
    print_row([title, *columns])
    for name, row in rows.items():
        print_row([name, *(f"{row[key]:.4g}" if key in row else "" for key in columns)])


@cache
def _load_images(data: Path, name: str, download: bool) -> Images:
    archive = data / name / f"{name}.npz"
    parts = published_images(archive, IMAGE_SETS[name], data / "torchvision", download)
    pixels, classes = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return Images(pixels, classes.astype(np.int64), len(parts[0][0]))
