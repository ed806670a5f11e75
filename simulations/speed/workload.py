"""What all methods share: the rows, the networks, the goal and the clock."""

import functools
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from flwr_vfl.heads.head import mlp_head
from flwr_vfl.models.bottoms import DEFAULT_WIDTH, mlp


@dataclass(frozen=True)
class Workload:
    """A federation of ``.npz`` parties that hold every row, and the accuracy to reach on it.

    Attributes
    ----------
    labels : DataFrame
        Columns ``id``, ``label`` and ``split``.
    """

    labels: pd.DataFrame
    parties: dict[str, Path]
    goal: float
    seed: int

    @classmethod
    def on(cls, folder: Path, goal: float, seed: int) -> "Workload":
        """Split the rows in `folder` as a default training would: 70%, 10% and 20%."""
        labels = pd.read_csv(folder / "labels.csv", dtype={"id": str})
        place = np.random.default_rng(seed).permutation(len(labels)) / len(labels)
        labels["split"] = np.select([place < 0.7, place < 0.8], ["train", "validation"], "test")
        parties = {file.stem: file.absolute() for file in sorted(folder.glob("*.npz"))}
        return cls(labels, parties, goal, seed)

    def keys(self, out: Path, **settings: Any) -> dict[str, Any]:
        """Return the keys of flwr_vfl's job on these rows."""
        rows = {"labels": self.labels, "target": "label", "split_column": "split"}
        common = {"parties": self.parties, "seed": self.seed, "device": "cpu", "out": out}
        return rows | common | settings

    @functools.cached_property
    def targets(self) -> tuple[Tensor, Tensor]:
        """The training and the validation rows' classes."""
        classes = torch.tensor(pd.factorize(self.labels["label"], sort=True)[0])
        return self._parts(classes)

    def inputs(self, party: str) -> tuple[Tensor, Tensor]:
        """Read a party's file, and return its standardised training and validation rows."""
        with np.load(self.parties[party]) as file:
            rows = pd.Index(file["id"]).get_indexer(pd.Index(self.labels["id"]))
            train, validation = self._parts(torch.from_numpy(file["x"][rows]).flatten(1).float())
        spread, mean = torch.std_mean(train)
        return (train - mean) / spread, (validation - mean) / spread

    def bottom(self, party: str, inputs: Tensor) -> nn.Module:
        """Return the default bottom for these rows."""
        torch.manual_seed(1000 * self.seed + 1 + list(self.parties).index(party))
        return mlp(inputs.shape[1:], DEFAULT_WIDTH)

    def head(self) -> nn.Module:
        """Return the default head."""
        torch.manual_seed(1000 * self.seed)
        return mlp_head(DEFAULT_WIDTH * len(self.parties), self.labels["label"].nunique())

    def _parts(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        train, validation = (
            rows[torch.tensor((self.labels["split"] == part).to_numpy())]
            for part in ("train", "validation")
        )
        return train, validation


@dataclass(frozen=True)
class Reading:
    """Where a method stood after an epoch. `cpu_seconds` are this process's alone."""

    accuracy: float
    exchanges: float
    seconds: float
    cpu_seconds: float


@dataclass
class Clock:
    """Notes one method's readings. The first is taken before any training of the bottoms."""

    readings: list[Reading] = field(default_factory=list)
    _began: tuple[float, float] = field(
        default_factory=lambda: (time.perf_counter(), time.process_time())
    )

    def read(self, accuracy: float, exchanges: int = 0) -> Reading:
        """Note and return a reading."""
        wall, cpu = time.perf_counter() - self._began[0], time.process_time() - self._began[1]
        self.readings.append(Reading(accuracy, exchanges, wall, cpu))
        return self.readings[-1]


@torch.no_grad()
def accuracy(head: nn.Module, embeddings: list[Tensor], targets: Tensor) -> float:
    """Return the share of rows that `head` gets right."""
    return float((head(torch.cat(embeddings, 1)).argmax(1) == targets).double().mean())
