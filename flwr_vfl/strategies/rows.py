"""The label holder's rows: their targets and their split."""

import hashlib

import numpy as np
import torch

from flwr_vfl.data.labels.reading import Labels
from flwr_vfl.data.labels.splitting import TRAIN, split_by_date, split_rows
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
    training_targets : Tensor
        The targets that the parties are trained against. Under label protection they are flipped,
        and nothing a party can see may depend on any others.
    weights : Tensor, optional
        ``[rows]``, above zero and with a mean of 1 over the training rows. None without `weight`.
    training_weights : Tensor, optional
        The weights that the parties are trained with. None under label protection, because
        weights often depend on the true label and show in the size of a gradient.
    """

    def __init__(self, labels: Labels, settings: StrategySettings, secret: bytes) -> None:
        self.labels = labels
        self.ids: np.ndarray = labels.ids
        target, values = labels.target, labels.values
        outputs = len(target.classes) or len(target.columns)
        self.task = Task(target.kind, outputs, settings.threshold)
        training_targets = self._protect(settings.label_epsilon, settings.dataset, secret)
        split, shares = labels.split, (settings.validation_share, settings.test_share)
        if labels.dates is not None:
            split = split_by_date(labels.dates, *shares)
        if split is None:
            strata = None if self.task.is_regression else training_targets
            split = split_rows(len(values), strata, *shares, derive_key(secret, "split"))
        self.split = torch.from_numpy(split.copy())
        self.weights: torch.Tensor | None = None
        if labels.weights is not None:
            relative = labels.weights / labels.weights.max()
            weights = torch.from_numpy(relative / relative[split == TRAIN].mean())
            self.weights = weights.to(getattr(torch, settings.precision))
        self.training_weights = self.weights if settings.label_epsilon is None else None
        self.scale = torch.zeros(0)
        self.targets, self.training_targets = torch.tensor(values), torch.tensor(training_targets)
        if self.task.is_regression:
            train = self.targets[self.split == TRAIN]
            spread = train.std(0, correction=0)
            self.scale = torch.stack([train.mean(0), torch.where(spread > 0, spread, 1)])
            standard = (self.targets - self.scale[0]) / self.scale[1]
            self.targets = self.training_targets = standard.to(getattr(torch, settings.precision))

    def digest(self) -> str:
        """Return a digest of everything read from the labels file. It never leaves the server."""
        digest = hashlib.sha256("\0".join(self.ids).encode())
        digest.update(self.labels.values.tobytes() + self.split.numpy().tobytes())
        if self.labels.weights is not None:
            digest.update(self.labels.weights.tobytes())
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
