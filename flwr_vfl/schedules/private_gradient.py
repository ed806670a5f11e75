"""The label holder's side of one party's sums. Nothing else about a label reaches that party."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flwr_vfl.models.task import encode_targets
from flwr_vfl.privacy.accountant import Accountant
from flwr_vfl.privacy.bounding import Floats, bound_values, bound_weights
from flwr_vfl.protocol.lattice import CHUNK, CiphertextError, Integers, SecretKey
from flwr_vfl.protocol.sums import GRADIENT_STEPS, UNIT, SumsShape
from flwr_vfl.schedules.plan import TeamPlan

SETS = 2
_BASE_SHARE, _FIRST_SET_SHARE = 0.02, 0.2


class PrivateGradient:
    """The gradient of one party's training `rows`, and the noise for its sums.

    The gradient is ``base - target``, with targets bounded so that one label can change one row of
    it by at most a known norm. A party's row of features has a norm of at most 1, so that is also
    the sensitivity of each set of sums.

    Attributes
    ----------
    gradient : Tensor
        ``[rows, outputs]``, before any hook.
    """

    def __init__(self, plan: TeamPlan, party: str, rows: Tensor, epsilon: float) -> None:
        accountant, task = Accountant(epsilon, plan.noise_key(party)), plan.task
        labels, self._encrypts = plan.labels[rows], plan.settings.encrypts
        self._is_classes = task.kind == "multiclass"
        targets = encode_targets(task, labels).double().numpy()
        if task.is_regression:
            targets = bound_values(targets, accountant)
        weights = np.ones(len(rows))
        if plan.label_weights is not None:
            classes = np.zeros(len(rows), np.int64) if task.is_regression else labels.numpy()
            weights = plan.label_weights[rows].double().numpy()
            weights = bound_weights(weights, classes, task.outputs, accountant)
        self.shape = SumsShape(len(rows), targets.shape[1])
        norm = math.sqrt(2 if self._is_classes else self.shape.outputs)
        release = accountant.allot("base", _BASE_SHARE, norm)
        totals = targets.sum(0) + release.noise(self.shape.outputs)
        self._base = _base_rates(totals, len(rows), release.deviation, self._is_classes)
        self._base_deviation = release.deviation
        self.gradient = torch.from_numpy(weights[:, None] * (self._base - targets))
        first = accountant.allot("sums 0", _FIRST_SET_SHARE * accountant.left, norm)
        self._releases = first, accountant.allot("sums 1", accountant.left, norm)
        self._key: SecretKey | None = None

    def terms(self) -> dict[str, Any]:
        """Return what the party needs to read its sums: the base, and the size of each noise."""
        deviations = (self._base_deviation, *(release.deviation for release in self._releases))
        return {"base": torch.from_numpy(self._base), "deviations": deviations}

    def request(self, gradient: Tensor) -> dict[str, Tensor]:
        """Return the fields that ask for a set of sums against `gradient`, under a new key."""
        integers = self._integers(gradient)
        if not self._encrypts:
            return {"integers": torch.from_numpy(integers).int()}
        self._key = SecretKey(self.shape.bits)
        content = bytearray(self._key.encrypt(integers))
        return {"ciphertexts": torch.frombuffer(content, dtype=torch.uint8)}

    def answer(self, number: int, sums: Tensor, features: int) -> Tensor:
        """Return a party's masked `sums` of set `number` with noise, by feature and output."""
        shape = self.shape
        if features % CHUNK or not 0 < features <= shape.most_features:
            raise CiphertextError("it has more sums than a party may ask for")
        if self._key is not None and sums.dtype == torch.uint8:
            masked = self._key.decrypt(sums.numpy().tobytes(), features, shape.outputs)
        elif not self._encrypts and sums.shape == (features * shape.outputs,):
            masked = sums.long().view(features, -1).numpy()
        else:
            raise CiphertextError("it is not of the kind that was asked for")
        # The sums are integers, so this is the same as rounding them after exact noise.
        noise = np.rint(UNIT * self._releases[number].noise(features, shape.outputs))
        return (
            torch.from_numpy((masked + noise.astype(np.int64)) % shape.modulus).double().flatten()
        )

    def _integers(self, gradient: Tensor) -> Integers:
        """Return the summed rows' gradient in steps, held to the bounds whatever a hook did."""
        gradient = gradient.double().cpu()[self.shape.summed].nan_to_num()
        targets = (self._base - gradient.numpy()).clip(0, 1)
        steps = np.rint(GRADIENT_STEPS * targets)
        if self._is_classes:
            # Two points with no negative entry, in the unit ball, are at most √2 apart.
            norms = np.linalg.norm(steps, axis=1, keepdims=True)
            steps = np.floor(steps * (GRADIENT_STEPS / np.maximum(norms, GRADIENT_STEPS)))
        return np.asarray(np.rint(GRADIENT_STEPS * self._base) - steps, np.int64)


def _base_rates(totals: Floats, rows: int, deviation: float, is_classes: bool) -> Floats:
    """Return means strictly between 0 and 1 from noisy `totals`."""
    least = min(0.25, deviation / (2 * rows))
    if not is_classes:
        return (totals / rows).clip(least, 1 - least)
    # James and Stein's estimate. With many small classes, most of the differences are noise.
    excess = totals - totals.mean()
    kept = max(0, 1 - (len(totals) - 3) * deviation**2 / (excess @ excess))
    shares = (1 / len(totals) + kept * excess / rows).clip(min=least)
    return np.asarray(shares / shares.sum())
