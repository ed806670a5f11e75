"""What the training's rows looked like: one side's columns, or a party's embeddings.

A reference holds counts and moments, and no single row. It sums rows up as a *tally*, a vector that
starts with their number. Tallies add, so a window needs no rows either.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch

from flwr_vfl.monitoring.stability import (
    MAX_BINS,
    MIN_ROWS,
    SHIFTED,
    Array,
    Histograms,
    gap_of,
    limit,
    psi,
)
from flwr_vfl.store import storage

_MOST_ROWS = 20_000
_MOST_SERIES = 1000
# Of a wide column's features, such as a text's. Its value comes first, and its flags last.
_AT_EACH_END = 16
_MOST_COMPONENTS = 16
_MOST_SCORES = 3
# Of the largest. Weaker components are mostly rounding.
_LEAST_VARIANCE = 1e-4
# In deviations, so that no single row moves a mean far.
_CLIP = 3.0
# A score blends several columns, so a shift in one of them shows at a fraction of its size.
_SCORE_SHIFTED = 0.04


@dataclass(frozen=True)
class Shift:
    """One population stability index. `column` is empty unless `kind` is ``column``."""

    kind: Literal["scores", "missing", "column"]
    psi: float
    limit: float
    rows: int
    column: str = ""

    @property
    def is_drift(self) -> bool:
        """Whether it is large enough to matter, and too large for chance."""
        return bool(self.psi > self.limit)


@dataclass(frozen=True)
class ColumnReference:
    """The distribution of each of one side's columns, after preprocessing.

    A series is a weighted sum of neighbouring features: one feature, or a category's number.

    Attributes
    ----------
    names : list of str
        The column of each series. A number and its flag for missing values are two series.
    starts, weights : ndarray
        Each series' first feature, and each feature's weight.
    """

    names: list[str]
    starts: Array
    weights: Array
    histograms: Histograms

    @classmethod
    def fit(
        cls, inputs: Array, names: Sequence[str], row_weights: Array | None = None
    ) -> Self | None:
        """Describe `inputs` ``[rows, features]``, given each feature's column. Images give None."""
        if inputs.ndim != 2 or not len(inputs):
            return None
        inputs, starts = inputs[some := _some(len(inputs))], list[int]()
        weights = np.zeros(len(names), np.float32)
        for _, group in groupby(range(len(names)), names.__getitem__):
            if len(starts) >= _MOST_SERIES:
                break
            features = list(group)
            block = inputs[:, features]
            if np.isin(block, (0, 1)).all() and (block.sum(1) <= 1).all():
                # The rarest categories share the number 0 with those that training did not see.
                rank = np.argsort(np.argsort(-block.sum(0), kind="stable"))
                weights[features], own = np.maximum(MAX_BINS - 1 - rank, 0), features[:1]
            else:
                own = sorted({*features[:_AT_EACH_END], *features[-_AT_EACH_END:]})
                weights[own] = 1
            starts += own
        weights = weights[: features[-1] + 1]
        values = np.add.reduceat(inputs[:, : len(weights)] * weights, starts, axis=1)
        row_weights = None if row_weights is None else row_weights[some]
        histograms = Histograms.fit(values, np.zeros(len(values), bool), row_weights)
        return cls([names[start] for start in starts], np.array(starts), weights, histograms)

    def tally(self, inputs: Array) -> Array:
        """Sum up `inputs` ``[rows, features]``."""
        inputs = inputs[_some(len(inputs)), : len(self.weights)]
        counts = self.histograms.count(np.add.reduceat(inputs * self.weights, self.starts, axis=1))
        return np.concatenate([[len(inputs)], counts.ravel()], dtype=float)

    def compare(self, tally: Array) -> list[Shift]:
        """Return each column's shift, largest first, or nothing if there are too few rows."""
        if (rows := int(tally[0])) < MIN_ROWS:
            return []
        indices, limits = self.histograms.compare(tally[1:].reshape(-1, MAX_BINS), SHIFTED)
        worst = {self.names[at]: at for at in np.argsort(indices / limits)}
        shifts = (Shift("column", indices[at], limits[at], rows, n) for n, at in worst.items())
        return sorted(shifts, key=lambda shift: -shift.psi)


@dataclass(frozen=True)
class PartyReference:
    """The distribution of one party's embeddings, and how often it lacked a row.

    Two things are compared. The *scores* are the best linear predictions of the target from the
    embedding, and its first principal component. The mean of the whole embedding also shows a
    shift in a column that the scores hardly use: between two normal distributions of the same
    covariance, the index is the squared Mahalanobis distance of their means.

    Attributes
    ----------
    presence : ndarray
        How many of the label holder's rows the party held, and how many it lacked.
    centre, axes : ndarray
        From an embedding to its principal components, each of variance 1.
    probes : ndarray
        ``[components, scores]``.
    mean, precision : ndarray
        The clipped components' mean, and the inverse of their covariance.
    mean_gap : ndarray
        As `gap_of` returns it.
    """

    presence: Array
    centre: Array
    axes: Array
    probes: Array
    mean: Array
    precision: Array
    mean_gap: Array
    histograms: Histograms

    @classmethod
    def fit(
        cls,
        embeddings: Array,
        targets: Array,
        held_out: Array,
        presence: tuple[int, int],
        weights: Array | None = None,
    ) -> Self:
        """Describe `embeddings` ``[rows, width]``, given `targets`: values or one-hot classes."""
        embeddings = embeddings.astype(float)
        centre = embeddings.mean(0)
        centred = embeddings - centre
        variances, vectors = np.linalg.eigh(centred.T @ centred / len(centred))
        # A party that always sends the same keeps one component, with which any change shows.
        variances = np.maximum(variances[::-1], 1e-8 * (1 + centre @ centre))
        kept = min(_MOST_COMPONENTS, int((variances >= _LEAST_VARIANCE * variances[0]).sum()))
        axes = vectors[:, ::-1][:, :kept] / np.sqrt(variances[:kept])
        components = centred @ axes
        directions, strengths, _ = np.linalg.svd(
            components.T @ (targets - targets.mean(0)), full_matrices=False
        )
        probes = directions[:, strengths > 1e-6 * strengths[0]][:, :_MOST_SCORES]
        probes = np.hstack([probes, np.eye(kept, 1)])
        clipped = components.clip(-_CLIP, _CLIP)
        # The ridge is for components that were all outliers, of which clipping leaves little.
        covariance = np.atleast_2d(np.cov(clipped.T, bias=True)) + 0.05 * np.eye(kept)
        precision = np.linalg.inv(covariance)
        train, rest = (clipped[rows].sum(0) / max(1, rows.sum()) for rows in (~held_out, held_out))
        distance = (train - rest) @ precision @ (train - rest)
        gap = gap_of(np.array([distance]), np.array([kept]), held_out)
        histograms = Histograms.fit(components @ probes, held_out, weights)
        mean = np.average(clipped, 0, weights)
        return cls(np.array(presence), centre, axes, probes, mean, precision, gap, histograms)

    def tally(self, embeddings: Array, held: Array) -> Array:
        """Sum up `embeddings` ``[rows, width]``. One that is not finite counts as not `held`."""
        some = _some(len(held))
        embeddings, held = embeddings[some], held[some]
        usable = embeddings[held & np.isfinite(embeddings).all(1)].astype(float)
        components = (usable.clip(-1e30, 1e30) - self.centre) @ self.axes
        counts = self.histograms.count(components @ self.probes)
        sums = components.clip(-_CLIP, _CLIP).sum(0)
        return np.concatenate([[len(held), len(usable)], sums, counts.ravel()], dtype=float)

    def compare(self, tally: Array) -> list[Shift]:
        """Return the shifts of the missing rows and the scores, where there are enough rows."""
        if tally[0] < MIN_ROWS:
            return []
        (asked, held), sums, counts = np.split(tally, [2, 2 + len(self.mean)])
        shifts = [self._missing(int(asked), int(held))]
        if held >= MIN_ROWS:
            indices, limits = self.histograms.compare(counts.reshape(-1, MAX_BINS), _SCORE_SHIFTED)
            moved, rows = sums / held - self.mean, (self.histograms.counts[0].sum(), held)
            indices = np.append(indices, moved @ self.precision @ moved)
            limits = np.append(limits, limit(np.array([len(moved)]), rows, self.mean_gap, SHIFTED))
            worst = (indices / limits).argmax()
            shifts.append(Shift("scores", indices[worst], limits[worst], int(held)))
        return shifts

    def _missing(self, asked: int, held: int) -> Shift:
        total = self.presence.sum()
        index = psi(self.presence[None], np.array([[held, asked - held]]))[0]
        # Fewer missing rows do no harm, and are usual where the ids come from the parties' files.
        has_risen = held / asked < self.presence[0] / total
        bound = limit(np.ones(1), (total, asked), np.zeros(1), SHIFTED)[0]
        return Shift("missing", index if has_risen else 0.0, bound, asked)


Reference = ColumnReference | PartyReference


def save_references(path: Path, references: Mapping[str, Reference]) -> None:
    """Write the references of a model's sources, by name."""
    columns, tensors = {}, dict[str, torch.Tensor]()
    for source, reference in references.items():
        arrays = vars(reference) | vars(reference.histograms)
        columns[source] = arrays.get("names")
        kept = {k: torch.tensor(v) for k, v in arrays.items() if isinstance(v, np.ndarray)}
        tensors |= storage.nest(source, kept)
    storage.save(path, "drift reference", {"columns": columns}, tensors)


def load_references(path: Path) -> dict[str, Reference]:
    """Read back what `save_references` wrote."""
    fields, tensors = storage.load(path, "drift reference")
    references: dict[str, Reference] = {}
    for source, names in fields["columns"].items():
        arrays = {key: value.numpy() for key, value in storage.unnest(source, tensors).items()}
        histograms = Histograms(*map(arrays.pop, ("edges", "counts", "gap")))
        references[source] = (
            PartyReference(**arrays, histograms=histograms)
            if names is None
            else ColumnReference(names, **arrays, histograms=histograms)
        )
    return references


def _some(rows: int) -> Array | slice:
    """Return which of so many rows to look at. More would not change an index."""
    if rows <= _MOST_ROWS:
        return slice(None)
    return np.random.default_rng(0).choice(rows, _MOST_ROWS, replace=False)
