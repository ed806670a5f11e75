"""The label holder's rows: their targets, their split, and who holds which."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from flwr_vfl.data.labels.reading import Labels
from flwr_vfl.data.labels.splitting import TEST, TRAIN, VALIDATION, split_rows
from flwr_vfl.errors import InputError
from flwr_vfl.models.task import Task
from flwr_vfl.privacy.randomized_response import flip_labels
from flwr_vfl.randomness import derive_key
from flwr_vfl.strategies.settings import StrategySettings


class JobRows:
    """The labelled rows, sorted by id and split before any party is asked about them.

    Attributes
    ----------
    targets : Tensor
        The true targets; standardised by `scale` ``[2, outputs]`` for regression.
    teaching : Tensor
        The targets that the parties are trained against. Under label protection they are flipped,
        and nothing a party can see may depend on any others.
    held : dict
        For each party, ``[rows]``: true where it holds the row.
    """

    def __init__(self, labels: Labels, settings: StrategySettings, secret: bytes) -> None:
        self.labels = labels
        self.ids: np.ndarray = labels.ids
        target, values = labels.target, labels.values
        outputs = len(target.classes) or len(target.columns)
        self.task = Task(target.kind, outputs, settings.threshold)
        teaching = self._protect(settings.label_epsilon, settings.dataset, secret)
        split = labels.split
        if split is None:
            strata = None if self.task.is_regression else teaching
            shares = settings.validation_share, settings.test_share
            split = split_rows(len(values), strata, *shares, derive_key(secret, "split"))
        self.split = torch.from_numpy(split.copy())
        self.scale = torch.zeros(0)
        self.targets, self.teaching = torch.tensor(values), torch.tensor(teaching)
        if self.task.is_regression:
            train = self.targets[self.split == TRAIN]
            spread = train.std(0, correction=0)
            self.scale = torch.stack([train.mean(0), torch.where(spread > 0, spread, 1)])
            standard = (self.targets - self.scale[0]) / self.scale[1]
            self.targets = self.teaching = standard.to(getattr(torch, settings.precision))
        self.held: dict[str, Tensor] = {}

    def of(self, parties: Sequence[str], part: int) -> Tensor:
        """Return the rows of one part of the split that any of `parties` holds."""
        anyone = torch.stack([self.held[party] for party in parties]).any(0)
        return (anyone & (self.split == part)).nonzero()[:, 0]

    def in_order(self, parties: Sequence[str]) -> Tensor:
        """Return the training, then the validation, then the test rows that any of them holds."""
        return torch.cat([self.of(parties, part) for part in (TRAIN, VALIDATION, TEST)])

    def holders(self, parties: Sequence[str], rows: Tensor) -> Tensor:
        """Return ``[rows, parties]``, true where the party holds the row."""
        return torch.stack([self.held[party][rows] for party in parties], dim=1)

    def digest(self) -> str:
        """Return a digest of everything read from the labels file. It never leaves the server."""
        digest = hashlib.sha256("\0".join(self.ids).encode())
        digest.update(self.labels.values.tobytes() + self.split.numpy().tobytes())
        if self.labels.features is not None:
            digest.update(self.labels.features.digest().encode())
        return digest.hexdigest()

    def _protect(self, epsilon: float | None, dataset: str, secret: bytes) -> np.ndarray:
        if epsilon is None:
            return self.labels.values
        if self.task.is_regression:
            raise InputError(
                "label_epsilon flips each label to another class, and a regression target has no "
                "classes. Cut the target into classes, or leave label_epsilon out."
            )
        # Two sets of labels under the same coins would differ only where both are true.
        target = self.labels.target
        key = derive_key(secret, "flips", dataset, *target.columns, *target.classes)
        return flip_labels(self.labels.values, self.ids.tolist(), self.task.outputs, epsilon, key)
