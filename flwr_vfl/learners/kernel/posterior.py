"""What noisy sums say about a generalised linear model, and which sums to ask for next.

Such a model depends on the labels only through sums of features against them (Patrini et al.,
2016). With measured features ``M``, the sums ``Mᵀ(y - base) + noise`` are about normal, with mean
``Mᵀ(p(w) - base)`` and covariance ``MᵀVM + σ²I``, where ``V`` holds each label's variance.
Gauss-Newton steps find the posterior. Each term's prior variance is chosen by the evidence (MacKay,
1992), which takes the place of early stopping.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg, optimize, special

from flwr_vfl.learners.kernel.basis import Array, Features, Term
from flwr_vfl.models.task import Loss

# How many steps a fit takes, and before which of them it linearises anew.
_STEPS = {"squared": (4, (0, 1)), "logistic": (5, (0, 1, 2, 3)), "softmax": (9, (0, 1, 2, 4, 6))}
_EVIDENCE_STEPS, _SMALLEST_STEP = 2, 0.05
_SAMPLE_ROWS, _ROWS_PER_SUM = 8000, 12
# A variance's first guess counts as this many well-determined weights. It keeps it above zero.
_PRIOR_COUNT = 0.05
# About the deviation of a regression's target, once it is between 0 and 1.
VALUE_DEVIATION = 0.26


@dataclass(frozen=True)
class Measurement:
    """One set of sums, of the features ``gains * (features @ directions)``.

    Attributes
    ----------
    gains : ndarray
        ``[rows]``, which bring each row's norm to at most 1.
    sums : ndarray
        ``[directions, outputs]``, against the targets less the base, with noise of `deviation`.
    """

    directions: Array
    gains: Array
    sums: Array
    deviation: float


class Posterior:
    """The weights of `features` for targets in [0, 1], whose means are about `base`.

    Parameters
    ----------
    loss : str
        Under ``"squared"``, a score is in deviations of the target.
    start : mapping
        The `state` of an earlier posterior, whose terms come first in this one.
    """

    def __init__(
        self,
        features: Features,
        terms: Sequence[Term],
        base: Array,
        loss: Loss,
        start: Mapping[str, Array],
    ) -> None:
        self._features, self._terms, self._base = features, terms, base
        self._loss = loss
        self._means = features.sums(np.full((len(features), 1), 1 / len(features)))[:, 0]
        self._groups = np.repeat(np.arange(len(terms) + 1), [1, *(len(t.factor) for t in terms)])
        scale = {"squared": 0.4, "logistic": 1.5, "softmax": 4}[loss]
        guesses = {"hats": 1, "identities": 0.5, "axes": len(terms) / 2, "kernel": len(terms) / 2}
        self._guess = np.array([1, *(scale * guesses[t.kind] / len(terms) for t in terms)])
        self.variances, self._weights = self._guess.copy(), np.zeros((len(self._means), len(base)))
        if start:
            self.variances[: len(start["variances"])] = start["variances"]
            self._weights[: len(start["weights"])] = start["weights"]
        self._precision = np.zeros((len(self._means),) * 2)

    @property
    def weights(self) -> Array:
        """The posterior mean ``[features, outputs]``. The scores are ``features @ weights``."""
        return self._to_features(self._weights)

    def state(self) -> dict[str, Array]:
        """Return what a later posterior starts from."""
        return {"weights": self._weights, "variances": self.variances}

    def observe(self, measurements: Sequence[Measurement]) -> tuple[Array, Array]:
        """Linearise `measurements` at the present weights.

        Returns
        -------
        tuple of ndarray
            The Cholesky factor of the sums' covariance, and their Jacobian whitened by it.
        """
        noise = np.concatenate([np.full(len(m.sums), m.deviation**2) for m in measurements])
        rows, shares = self._sample(len(noise))
        sample = self._features[rows]
        slopes, variances = self._slopes(sample)
        scales = np.sqrt(shares * variances)
        measured = np.hstack(
            [sample @ m.directions * _column(scales * m.gains[rows]) for m in measurements]
        )
        covariance = (measured.T @ measured).astype(float)
        covariance[np.diag_indices(len(noise))] += noise + 1e-5 * covariance.diagonal()
        lower = linalg.cholesky(covariance, lower=True)
        measured *= _column(shares * slopes / scales)
        jacobian = self._from_features(sample.sums(measured)).T
        jacobian = linalg.solve_triangular(lower, jacobian, lower=True)
        self._precision = jacobian.T @ jacobian
        return lower, jacobian

    def fit(self, measurements: Sequence[Measurement]) -> None:
        """Move to the posterior given `measurements`."""
        residual = self._residual(self._weights, measurements)
        steps, observed = _STEPS[self._loss]
        for step in range(steps):
            if step in observed:
                lower, jacobian = self.observe(measurements)
            white = linalg.solve_triangular(lower, residual, lower=True)
            target = self._solve(jacobian.T @ white + self._precision @ self._weights)
            before, length = self._cost(self._weights, white), 1.0
            while length > _SMALLEST_STEP:
                trial = self._weights + length * (target - self._weights)
                after = self._residual(trial, measurements)
                if self._cost(trial, linalg.solve_triangular(lower, after, lower=True)) <= before:
                    self._weights, residual = trial, after
                    break
                length /= 2

    def plan(self, deviation: float, most: int) -> tuple[Array, Array]:
        """Return the directions and gains of the sums that would lower the error most.

        Along each eigenvector of the posterior's uncertainty, of variance λ against the labels' own
        noise, a share ``a²`` of the rows' norm removes ``λ² / (λ + 1 + ν / a²)`` of the error. So
        the best shares are ``(κλ - ν)₊ / (λ + 1)``, with κ such that they add up to 1.
        """
        features = self._features
        rows, shares = self._sample(len(self._means) // 2)
        slopes, variances = self._slopes(features[rows])
        information = shares * slopes**2 / variances
        precision = self._precision + np.diag(1 / self.variances[self._groups])
        root = linalg.solve_triangular(linalg.cholesky(precision), np.eye(len(precision)))
        root = self._to_features(root)
        scaled = features[rows] @ root * _column(np.sqrt(information))
        sizes, axes = linalg.eigh(scaled.T @ scaled, driver="evd")
        sizes, axes = sizes[::-1][:most].clip(min=1e-9).astype(float), axes[:, ::-1][:, :most]
        noise = deviation**2 / (shares @ variances)

        def portions(log_level: float) -> Array:
            return np.asarray((np.exp(log_level) * sizes - noise).clip(min=0) / (sizes + 1))

        best = portions(optimize.brentq(lambda level: portions(level).sum() - 1, -60, 60))
        used = max(1, np.count_nonzero(best))
        directions = root @ (axes * np.sqrt(best * information.sum() / sizes))[:, :used]
        norms = np.concatenate(
            [
                np.linalg.norm(features[start : start + _SAMPLE_ROWS] @ directions, axis=1)
                for start in range(0, len(features), _SAMPLE_ROWS)
            ]
        )
        # A longer row is shortened, and so counts for less. That costs less than more noise.
        radius = np.quantile(norms[rows], 0.5, weights=information, method="inverted_cdf") + 1e-12
        return (directions / radius).astype(np.float32), radius / np.maximum(norms, radius)

    def expected(self, scores: Array) -> Array:
        """Return the targets that go with `scores`."""
        if self._loss == "logistic":
            return np.asarray(special.expit(scores + special.logit(self._base)))
        if self._loss == "softmax":
            return np.asarray(special.softmax(scores + np.log(self._base, dtype=np.float32), 1))
        return np.asarray(self._base + VALUE_DEVIATION * scores)

    def _slopes(self, features: Features) -> tuple[Array, Array]:
        """Return for each row the slope of its expected target in its score, and its variance."""
        scores = features @ self.weights
        if self._loss == "logistic":
            share = self.expected(scores)[:, 0].clip(1e-4, 1 - 1e-4)
            return share * (1 - share), share * (1 - share)
        if self._loss == "softmax":
            # One slope stands for all classes: between the mean eigenvalue of ``diag(p) - ppᵀ``
            # and that of the few classes in doubt.
            shares = self.expected(scores).astype(float)
            squares, cubes = np.square(shares).sum(1), (shares**3).sum(1)
            slopes = np.sqrt((squares - 2 * cubes + squares**2).clip(1e-7) / (len(self._base) - 1))
            return slopes, slopes
        ones, unexplained = np.ones(len(scores)), max(0.15, 1 - float(scores.var(0).mean()))
        return VALUE_DEVIATION * ones, VALUE_DEVIATION**2 * unexplained * ones

    def _sample(self, sums: int) -> tuple[Array, Array]:
        """Return rows that stand for all in the covariances, and how many each stands for.

        Rows with rare features, and rows whose class is in doubt, are the likeliest.
        """
        features, count = self._features, max(_SAMPLE_ROWS, _ROWS_PER_SUM * sums)
        if len(features) <= count:
            return np.arange(len(features)), np.ones(len(features))
        thin = features.thin
        rarity = thin @ (1 / np.maximum(thin.sum(0), 1))
        doubt = self._slopes(features)[1]
        chances = (count / 3 * (1 / len(doubt) + doubt / doubt.sum() + rarity / rarity.sum())).clip(
            max=1
        )
        rows = np.flatnonzero(np.random.default_rng(0).random(len(chances)) < chances)
        return rows, 1 / chances[rows]

    def _residual(self, weights: Array, measurements: Sequence[Measurement]) -> Array:
        """Return the sums less what `weights` would make them, over all rows."""
        excess = self.expected(self._features @ self._to_features(weights)) - self._base
        totals = self._features.sums(np.hstack([m.gains[:, None] * excess for m in measurements]))
        parts = zip(measurements, np.hsplit(totals, len(measurements)), strict=True)
        return np.vstack([m.sums - m.directions.T @ t[: len(m.directions)] for m, t in parts])

    def _cost(self, weights: Array, white: Array) -> float:
        prior = np.square(weights).sum(1) @ (1 / self.variances[self._groups])
        return float(np.square(white).sum() + prior)

    def _solve(self, evidence: Array) -> Array:
        """Return the posterior mean of the linearised model, and update the prior variances."""
        for step in range(_EVIDENCE_STEPS + 1):
            prior = self.variances[self._groups]
            upper = linalg.cholesky(self._precision + np.diag(1 / prior), check_finite=False)
            mean = np.asarray(linalg.cho_solve((upper, False), evidence))
            if step < _EVIDENCE_STEPS:
                spread = np.square(linalg.lapack.dtrtri(upper)[0]).sum(1)
                determined = np.bincount(self._groups, (1 - spread / prior).clip(min=0))
                energy = np.bincount(self._groups, np.square(mean).mean(1))
                estimate = (energy + _PRIOR_COUNT * self._guess) / (determined + _PRIOR_COUNT)
                self.variances[1:] = estimate[1:].clip(1e-5, 100)
        return mean

    def _to_features(self, weights: Array) -> Array:
        """Map weights with independent priors to the features' own. Each term has a mean of 0."""
        mapped = weights.copy()
        for term in self._terms:
            own = weights[term.place]
            mapped[term.place] = term.factor @ own if term.factor.ndim > 1 else own
        mapped[0] -= self._means[1:] @ mapped[1:]
        return mapped

    def _from_features(self, sums: Array) -> Array:
        """Apply the transpose of `_to_features`."""
        sums[1:] -= self._means[1:, None] * sums[0]
        for term in self._terms:
            if term.factor.ndim > 1:
                sums[term.place] = term.factor.T @ sums[term.place]
        return sums


def _column(values: Array) -> Array:
    return values.astype(np.float32)[:, None]
