"""A party that follows the protocol ranks its training labels by its noisy sums."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

Floats = NDArray[np.floating]

_NEWTON_STEPS, _HALVINGS = 4, 8


@dataclass(frozen=True)
class Projection:
    """Spread what a model does not explain of the sums back over the training rows.

    Attributes
    ----------
    features : ndarray
        ``[rows, sums]``, the matrix ``M`` that was summed.
    sums : ndarray
        ``[sums, outputs]``, ``Mᵀ(targets - expected)`` with noise of `deviations` ``[sums]``.
    expected : ndarray
        ``[rows, outputs]``, the targets that the party's model expects.
    """

    features: Floats
    sums: Floats
    deviations: Floats
    expected: Floats

    def linear(self, variances: Floats) -> Floats:
        """Return the best linear estimate of targets that have these `variances` ``[rows]``."""
        weights = self._solve(variances, self.sums)
        return self.expected + variances[:, None] * (self.features @ weights)

    def logistic(self) -> Floats:
        """Return the log-odds ``[rows, 1]`` of binary labels.

        They are the least change to the model, in relative entropy, that explains the sums. Unlike
        `linear` that uses the labels' bounds, and so gets further with a rare class.
        """
        prior = special.logit(self.expected.clip(1e-6, 1 - 1e-6))
        noise, totals = self.deviations[:, None] ** 2, self.sums + self.features.T @ self.expected

        def cost(move: tuple[Floats, Floats]) -> float:
            weights, odds = move
            return float(
                np.logaddexp(0, odds).sum() + np.vdot(noise * weights / 2 - totals, weights)
            )

        weights, odds = np.zeros_like(totals), prior
        for _ in range(_NEWTON_STEPS):
            shares = special.expit(odds)
            left = totals - self.features.T @ shares - noise * weights
            step = self._solve((shares * (1 - shares))[:, 0], left)
            change, lengths = self.features @ step, 0.5 ** np.arange(_HALVINGS)
            weights, odds = min(
                ((weights + n * step, odds + n * change) for n in lengths), key=cost
            )
        return np.asarray(odds)

    def _solve(self, variances: Floats, sums: Floats) -> Floats:
        scaled = self.features * np.sqrt(variances).astype(self.features.dtype)[:, None]
        covariance = (scaled.T @ scaled).astype(float)
        # The second term is for rounding, where there is no noise.
        covariance += np.diag(self.deviations**2 + 1e-5 * covariance.diagonal())
        return np.asarray(linalg.cho_solve(linalg.cho_factor(covariance), sums))
