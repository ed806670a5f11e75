"""The budget of one party in one training, which every release about the labels goes through.

All releases are Gaussian, so they compose exactly: one of sensitivity Δ and deviation σ is
(Δ / σ)-GDP, and the squares of these add up (Dong, Roth and Su, 2022).
"""

import math
from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.privacy.keystream import keyed_normal
from flwr_vfl.privacy.noise import gaussian_epsilon

DELTA = 1e-5


def epsilon_of(mu: float) -> float:
    """Return the ε at `DELTA` of a μ-GDP release."""
    return gaussian_epsilon(0.5, 1 / mu, 1, DELTA)


@cache
def mu_of(epsilon: float) -> float:
    """Return the largest μ that is (ε, `DELTA`)-differentially private."""
    from scipy.optimize import brentq

    return float(brentq(lambda mu: epsilon_of(mu) - epsilon, DELTA, epsilon + 1, rtol=1e-12))


def composed(epsilons: Iterable[float]) -> float:
    """Return the ε at `DELTA` of several trainings together."""
    mu = math.hypot(*map(mu_of, epsilons))
    return epsilon_of(mu) if mu else 0.0


class Accountant:
    """Hands out noise against shares of a budget.

    A release has a name, and the same name gets the same noise, so that a repetition tells nothing
    new. The caller must add it to the same value each time.
    """

    def __init__(self, epsilon: float, key: bytes) -> None:
        self.mu, self._key = mu_of(epsilon), key
        self._shares: dict[str, float] = {}

    @property
    def left(self) -> float:
        """The share of the budget, in μ², that is not yet allotted."""
        return 1 - sum(self._shares.values())

    def allot(self, name: str, share: float, sensitivity: float) -> "Release":
        """Return the release of values that one label moves by at most `sensitivity`, in L2."""
        if name in self._shares or not 0 < share <= self.left + 1e-12:
            raise ValueError(f"The release '{name}' would overspend the privacy budget.")
        self._shares[name] = share
        return Release(sensitivity / (self.mu * math.sqrt(share)), self._key, name)


class Release:
    """One allotted release, whose noise has the standard deviation `deviation`."""

    def __init__(self, deviation: float, key: bytes, name: str) -> None:
        self.deviation, self._key, self._name = deviation, key, name

    def noise(self, *shape: int) -> NDArray[np.float64]:
        """Return the noise to add."""
        draws = keyed_normal(self._key, [self._name.encode()], math.prod(shape))
        return np.asarray(self.deviation * draws.numpy().reshape(shape))
