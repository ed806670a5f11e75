"""The label holder's rows: their targets and their split."""

import hashlib

import numpy as np
import torch

from flwr_vfl.data.labels.reading import Labels
from flwr_vfl.data.labels.splitting import TEST, TRAIN, split_by_date, split_by_id
from flwr_vfl.errors import InputError
from flwr_vfl.heads.links import candidate_links
from flwr_vfl.model_settings import StrategySettings
from flwr_vfl.models.task import Link, Task
from flwr_vfl.privacy.binned_response import binned_response
from flwr_vfl.privacy.randomized_response import flip_labels
from flwr_vfl.randomness import derive_key
from flwr_vfl.schedules import SCHEDULES
from flwr_vfl.strategies.old_checkpoints.split import old_labels, old_split


class JobRows:
    """The labelled rows, sorted by id and split before any party is asked about them.

    With `is_old`, they are as a checkpoint of format 1 or 2 had them.

    Attributes
    ----------
    targets : Tensor
        The true targets; standardised by `scale` ``[2, outputs]`` for regression.
    training_targets : Tensor
        The targets that the parties are trained against. Under label protection they are flipped,
        and nothing a party can see may depend on any others.
    links : list
        For the final head to choose from. They depend on the labels, so no party may learn of them.
    weights : Tensor, optional
        ``[rows]``, with a mean of 1 over the training rows that have any. None without `weight`.
    training_weights : Tensor, optional
        The weights that the parties are trained with. None under label protection, because
        weights often depend on the true label and show in the size of a gradient.
    """

    def __init__(
        self, labels: Labels, settings: StrategySettings, secret: bytes, *, is_old: bool = False
    ) -> None:
        self.labels = labels = old_labels(labels) if is_old else labels
        self.ids: np.ndarray = labels.ids
        target, values = labels.target, labels.values
        outputs = len(target.classes) or len(target.columns)
        from_scores = SCHEDULES[settings.schedule].sends_scores
        self.task = Task(target.kind, outputs, settings.threshold, from_scores=from_scores)
        training_targets = self._flipped(settings, secret)
        split, shares = labels.split, (settings.validation_share, settings.test_share)
        key = derive_key(secret, "split")
        if labels.real_dates is not None:
            split = split_by_date(labels.real_dates, *shares)
        if split is None and is_old:
            strata = None if self.task.is_regression else training_targets
            split = old_split(len(values), strata, *shares, key)
        if split is None:
            names = self.ids if labels.groups is None else labels.groups
            split = split_by_id(names.tolist(), *shares, key)
        self.split = torch.from_numpy(split.copy())
        if not (learnt := (split == TRAIN) & labels.counted).any():
            raise InputError(f"{labels.name}: every training row has a weight of 0. Raise some.")
        self.weights: torch.Tensor | None = None
        if labels.weights is not None:
            relative = labels.weights / labels.weights.max()
            weights = torch.from_numpy(relative / relative[learnt].mean())
            self.weights = weights.to(getattr(torch, settings.precision))
        self.training_weights = self.weights if settings.label_epsilon is None else None
        settings.check_task(target.kind)
        self.scale, self.links = torch.zeros(0), [Link()]
        self.targets, self.training_targets = torch.tensor(values), torch.tensor(training_targets)
        if self.task.is_regression:
            train = self.targets[learnt]
            spread = train.std(0, correction=0)
            self.scale = torch.stack([train.mean(0), torch.where(spread > 0, spread, 1)])
            self.links = self._links(settings, self.targets[(split != TEST) & labels.counted])
            standard = (self.targets - self.scale[0]) / self.scale[1]
            self.targets = self.training_targets = standard.to(getattr(torch, settings.precision))
            if settings.label_epsilon is not None:
                key = self._noise_key(settings, secret)
                self.training_targets = self._binned(settings.label_epsilon, key)

    @property
    def training_labels(self) -> torch.Tensor:
        """`training_targets`, but a regression's true values in their own unit."""
        is_true = self.task.is_regression and self.training_targets is self.targets
        return torch.tensor(self.labels.values) if is_true else self.training_targets

    @property
    def label_weights(self) -> torch.Tensor | None:
        """`training_weights` as they were read."""
        return None if self.training_weights is None else torch.tensor(self.labels.weights)

    def digest(self) -> str:
        """Return a digest of everything read from the labels file. It never leaves the server."""
        digest = hashlib.sha256("\0".join(self.ids).encode())
        digest.update(self.labels.values.tobytes() + self.split.numpy().tobytes())
        if self.labels.weights is not None:
            digest.update(self.labels.weights.tobytes())
        if self.labels.features is not None:
            digest.update(self.labels.features.digest().encode())
        return digest.hexdigest()

    def _links(self, settings: StrategySettings, values: torch.Tensor) -> list[Link]:
        wanted = None if settings.loss == "auto" else settings.loss
        # A user's own head gives values, unless the user says otherwise.
        if settings.head.use not in ("mlp", "additive"):
            wanted = wanted or "squared"
        return candidate_links(wanted, values, self.scale, self.labels.target.columns)

    def _flipped(self, settings: StrategySettings, secret: bytes) -> np.ndarray:
        values, epsilon = self.labels.values, settings.label_epsilon
        if epsilon is None or self.task.is_regression:
            return values
        key = self._noise_key(settings, secret)
        return flip_labels(values, self.ids.tolist(), self.task.outputs, epsilon, key)

    def _binned(self, epsilon: float, key: bytes) -> torch.Tensor:
        """Return private stand-ins for a regression's targets, which share the budget equally."""
        train, ids, values = self.split.numpy() == TRAIN, self.ids.tolist(), self.labels.values
        columns = [
            binned_response(column, train, ids, epsilon / values.shape[1], derive_key(key, index))
            for index, column in enumerate(values.T)
        ]
        return torch.from_numpy(np.stack(columns, axis=1)).to(self.targets)

    def _noise_key(self, settings: StrategySettings, secret: bytes) -> bytes:
        # Two sets of labels under the same coins would differ only where both are true.
        target = self.labels.target
        return derive_key(secret, "flips", settings.dataset, *target.columns, *target.classes)
