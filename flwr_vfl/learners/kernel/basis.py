"""The features that the model is linear in. They are chosen from a party's own rows alone.

A quantity gets hat functions, an identity an indicator, and a vector its principal components.
Kernels on the columns that turn out to matter add their interactions.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special
from scipy.ndimage import median_filter

from flwr_vfl.data.features.layout import Column

Array = NDArray[Any]

_ALL_KNOTS, _MOST_KNOTS = 640, 28
# With more quantities than this they are also read as one vector, and past the second only so.
_WIDE, _WIDEST = 32, 320
_MOST_COMPONENTS, _COMPONENT_BANDS = 128, (0, 8, 24, 56, 128)
_MOST_IDENTITIES, _MOST_ORDINARY_VALUES, _FEWEST_ROWS, _FEWEST_ORDINARY_ROWS = 2048, 448, 2, 8
_SAMPLE_ROWS = 50_000


@dataclass(frozen=True)
class Features:
    """A matrix whose first columns are mostly zero. The very first is the constant 1."""

    thin: sparse.csr_array
    dense: Array

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: Array | slice) -> "Features":
        return Features(self.thin[rows], self.dense[rows])

    def __matmul__(self, weights: Array) -> Array:
        first, weights = self.thin.shape[1], weights.astype(np.float32, copy=False)
        product = self.thin @ weights[:first]
        if len(weights) > first:
            product += self.dense[:, : len(weights) - first] @ weights[first:]
        return np.asarray(product)

    def sums(self, values: Array) -> Array:
        """Return ``featuresᵀ values``."""
        values = values.astype(np.float32, copy=False)
        return np.vstack([self.thin.T @ values, self.dense.T @ values]).astype(float)


@dataclass(frozen=True)
class Term:
    """Features whose weights are ``factor @ w``, for independent normal ``w`` of one variance.

    Attributes
    ----------
    name : str
        Its kind and its column's number, as in ``"hats/3/0"``.
    factor : ndarray
        Square, or the diagonal of a diagonal matrix.
    """

    name: str
    place: slice
    factor: Array

    @property
    def kind(self) -> str:
        """``hats``, ``identities``, ``axes`` or ``kernel``."""
        return self.name.partition("/")[0]


class Basis:
    """Maps preprocessed rows to `Features`. `state` holds all that was fitted."""

    def __init__(self, columns: Sequence[Column], state: Mapping[str, Array]) -> None:
        self.columns, self.state = columns, dict(state)

    @classmethod
    def fit(cls, columns: Sequence[Column], inputs: Array) -> Self:
        """Return the basis without kernels for the training rows `inputs`."""
        rows, state = inputs.reshape(len(inputs), -1), {}
        sample = rows[:: math.ceil(len(rows) / _SAMPLE_ROWS)]
        scalars = [(i, c) for i, c in enumerate(columns) if not c.is_vector and not c.is_category]
        vectors = [f"{i}" for i, column in enumerate(columns) if column.is_vector]
        is_image = inputs.ndim > 2 and len(scalars) > _WIDE
        if len(scalars) <= _WIDEST and not is_image:
            count = int(np.clip(_ALL_KNOTS // max(1, len(scalars)), 2, _MOST_KNOTS))
            for index, column in scalars:
                for part, values in enumerate(column.quantities(rows).T):
                    if (knots := _knots(values, count)).shape[1] > 1:
                        state[f"hats/{index}/{part}"] = knots
        if not is_image:
            state |= _identities(columns, rows)
        basis = cls(columns, state)
        for name in vectors + ["wide"] * (len(scalars) > _WIDE):
            if (axes := _principal_axes(basis._vector(name, sample))).shape[1]:
                basis.state[f"axes/{name}"] = axes
        return basis

    def terms(self) -> list[Term]:
        """Return the terms in the order of their features, which follow the constant."""
        terms, start = [], 1
        for name, factor in self._factors():
            terms.append(Term(name, slice(start, start + len(factor)), factor))
            start += len(factor)
        return terms

    def features(self, inputs: Array) -> Features:
        """Return the features of `inputs` ``[rows, ...]``."""
        rows, state = inputs.reshape(len(inputs), -1), self.state
        places, values, start = [np.zeros(len(rows), np.int32)], [np.ones(len(rows))], 1
        for name in self._names("hats"):
            _, index, part = name.split("/")
            knots, own = state[name][0], self.columns[int(index)].quantities(rows)[:, int(part)]
            is_known = ~np.isnan(own)
            position = np.interp(np.nan_to_num(own), knots, np.arange(len(knots)))
            left = np.minimum(position.astype(np.int32), len(knots) - 2)
            places += [start + left, start + left + 1]
            values += [is_known * (left + 1 - position), is_known * (position - left)]
            start += len(knots)
        for name in self._names("identities"):
            own = state[name][self.columns[int(name.split("/")[1])].identities(rows)]
            places.append(start + own.clip(min=0))
            values.append((own >= 0).astype(float))
            start += int(state[name].max()) + 1
        data = np.stack(values, 1, dtype=np.float32, casting="unsafe").ravel()
        ends = np.arange(len(rows) + 1) * len(places)
        thin = sparse.csr_array((data, np.stack(places, 1).ravel(), ends), (len(rows), start))
        axes, kernels = self._names("axes"), self._names("kernel")
        widths = [state[n].shape[1] for n in axes] + [len(state[n]) for n in kernels]
        features = Features(thin, np.empty((len(rows), sum(widths)), np.float32))
        for name, stop, width in zip(axes + kernels, np.cumsum(widths), widths, strict=True):
            out, own = features.dense[:, stop - width : stop], state[name]
            if name in axes:
                out[:] = self._vector(name.partition("/")[2], rows) @ own[:-1] + own[-1]
            else:
                _kernel(name, features @ state[f"projection/{name}"], own, out)
        return features

    def add_kernel(self, kind: str, projection: Array, landmarks: Array) -> None:
        """Add a Laplace or Gaussian kernel between ``features @ projection`` and `landmarks`."""
        name = f"kernel/{kind}"
        self.state[name] = landmarks.astype(np.float32)
        self.state[f"projection/{name}"] = projection.astype(np.float32)

    def _names(self, kind: str) -> list[str]:
        return sorted(name for name in self.state if name.startswith(f"{kind}/"))

    def _factors(self) -> Iterator[tuple[str, Array]]:
        state = self.state
        for name in self._names("hats"):
            # A smooth curve, plus a straight line that carries on into tails with few rows.
            z = state[name][1]
            covariance = 0.7 * np.exp(-np.abs(z[:, None] - z) / 2) + 0.5 * np.outer(z, z)
            yield name, np.linalg.cholesky(covariance + 1e-6 * np.eye(len(z)))
        for name in self._names("identities"):
            yield name, np.ones(state[name].max() + 1)
        for name in self._names("axes"):
            for width in np.diff(np.minimum(_COMPONENT_BANDS, state[name].shape[1])):
                if width:
                    yield name, np.ones(width)
        for name in self._names("kernel"):
            # Nyström's approximation.
            gram = np.empty((len(state[name]),) * 2)
            _kernel(name, state[name].astype(float), state[name].astype(float), gram)
            lower = np.linalg.cholesky(gram + 1e-3 * np.eye(len(gram)))
            yield name, np.linalg.inv(lower).T

    def _vector(self, name: str, rows: Array) -> Array:
        if name != "wide":
            return np.asarray(np.nan_to_num(self.columns[int(name)].quantities(rows)))
        return rows[:, [c.start for c in self.columns if not c.is_vector and not c.is_category]]


def _kernel(name: str, points: Array, landmarks: Array, out: Array) -> None:
    np.matmul(points, -2 * landmarks.T, out=out)
    out += np.square(points).sum(1)[:, None]
    out += np.square(landmarks).sum(1)
    np.maximum(out, 0, out=out)
    if name == "kernel/laplace":
        np.sqrt(out, out=out)
    np.exp(np.negative(out, out=out), out=out)


def _knots(values: Array, count: int) -> Array:
    """Return ``[2, knots]``: values at even normal scores, which leaves tails room, and places.

    A knot's place is between its normal score and its scaled value, so that a gap stays a gap.
    """
    ordered = np.sort(values[~np.isnan(values)])
    if not len(ordered):
        return np.zeros((2, 0))
    scores = np.linspace(-1, 1, count) * special.ndtri(1 - 0.5 / len(ordered))
    knots = np.unique(ordered[(special.ndtr(scores) * len(ordered)).astype(int)])
    ranks = np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, side="right")
    return np.stack([knots, (special.ndtri(ranks / (2 * len(ordered))) + knots) / 2])


def _identities(columns: Sequence[Column], rows: Array) -> dict[str, Array]:
    """Return for each column the feature of each identity, or -1. The commonest get one.

    A repeated number that is no commoner than its neighbours is likely an ordinary value of a
    quantity. Those get fewer features, so that they do not crowd out codes and categories.
    """
    counts, is_ordinary = {}, [np.zeros(0, bool)]
    for index, column in enumerate(columns):
        if column.identity_count:
            own = np.bincount(column.identities(rows) + 1, minlength=column.identity_count + 1)[1:]
            numbers = own[: len(column.repeated)]
            ordinary = np.zeros(len(own), bool)
            ordinary[: len(numbers)] = numbers <= 2 * median_filter(numbers, 9) + 6
            counts[index] = own
            is_ordinary.append(ordinary)
    every, ordinary = np.concatenate([np.zeros(0), *counts.values()]), np.concatenate(is_ordinary)
    kept, order = np.zeros(len(every), bool), np.argsort(-every, kind="stable")
    kept[order[~ordinary[order]][:_MOST_IDENTITIES]] = True
    kept[order[ordinary[order]][:_MOST_ORDINARY_VALUES]] = True
    kept &= every >= np.where(ordinary, _FEWEST_ORDINARY_ROWS, _FEWEST_ROWS)
    parts = np.split(kept, np.cumsum([len(own) for own in counts.values()]))
    return {
        # The last entry is for the identity -1.
        f"identities/{index}": np.append(np.where(part, part.cumsum() - 1, -1), -1).astype(np.int32)
        for index, part in zip(counts, parts, strict=False)
        if part.any()
    }


def _principal_axes(vectors: Array) -> Array:
    """Return the map to principal components whose squares add up to 1, with its offset last."""
    from sklearn.utils.extmath import randomized_svd

    vectors = vectors[:: math.ceil(vectors.size / 4e6)].astype(np.float32)
    mean, count = vectors.mean(0), min(_MOST_COMPONENTS, *vectors.shape)
    _, sizes, axes = randomized_svd(vectors - mean, count, n_iter=3, random_state=0)
    axes = axes[sizes > 1e-4 * sizes[0]].T * math.sqrt(len(vectors) / max(sizes @ sizes, 1e-30))
    return np.vstack([axes, -mean @ axes]).astype(np.float32)
