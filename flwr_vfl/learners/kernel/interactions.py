"""Choose the kernels, once the first sums have shown which columns matter."""

from collections import defaultdict

import numpy as np
from scipy.spatial.distance import pdist

from flwr_vfl.learners.kernel.basis import Array, Basis, Features

_MOST_COLUMNS, _MOST_COMPONENTS = 10, 48
_TABLE_LANDMARKS, _VECTOR_LANDMARKS = 512, 1024
_SAMPLE_ROWS, _MOST_CELLS = 20_000, 70_000_000
# In mean distances between two rows. In a few dimensions, as on a map, rows allow finer detail.
_VECTOR_BANDWIDTH, _TABLE_BANDWIDTHS, _TABLE_DIMENSIONS = 0.9, (0.3, 1.0), (2, 7)


def add_kernels(basis: Basis, features: Features, weights: Array) -> None:
    """Add to `basis` a kernel on its vectors, and one on its most important other columns.

    `weights` ``[features, outputs]`` are those of the additive model.
    """
    rng, terms, most = np.random.default_rng(0), basis.terms(), _MOST_CELLS // len(features)
    sample = features[rng.permutation(len(features))[:_SAMPLE_ROWS]]
    effects: dict[str, Array] = defaultdict(lambda: np.zeros_like(weights))
    vector, axes = [], defaultdict(list)
    for term in terms:
        column, own = term.name.split("/")[1], np.zeros_like(weights)
        own[term.place] = weights[term.place]
        effects[column] += own
        if term.kind == "axes":
            vector += [(column, place) for place in range(term.place.start, term.place.stop)]
        elif term.kind == "hats":
            axes[column].append(np.zeros(len(weights)))
            axes[column][-1][term.place] = basis.state[term.name][1]
        elif basis.columns[int(column)].is_category or not basis.columns[int(column)].repeated:
            # Categories lie along their own effect.
            axes[column].append(np.linalg.svd(own, full_matrices=False)[0][:, 0])
    importance = {name: (sample @ own).var(0).sum() for name, own in effects.items()}
    chosen = sorted(axes, key=lambda name: -importance[name])[:_MOST_COLUMNS]
    if table := [
        axis * importance[name] ** 0.25 / max(float((sample @ axis).std()), 1e-9)
        for name in chosen
        for axis in axes[name]
    ]:
        count = min(_TABLE_LANDMARKS, most) // (2 if vector else 1)
        _add(basis, "laplace", sample, np.stack(table, 1), count)
    if vector:
        names = [name for name, _ in vector]
        places = [p for name, p in vector if p < vector[names.index(name)][1] + _MOST_COMPONENTS]
        count = min(_VECTOR_LANDMARKS, most // (2 if table else 1))
        _add(basis, "gaussian", sample, np.eye(len(weights))[:, places], count)


def _add(basis: Basis, kind: str, sample: Features, projection: Array, count: int) -> None:
    """Add a kernel with up to `count` distinct rows as its landmarks."""
    points = sample @ projection
    projection[0] -= points.mean(0)
    points -= points.mean(0)
    if len(points) > 1 and (width := pdist(points[:500]).mean()) > 1e-9:
        spread = points.T.astype(float) @ points
        dimensions = spread.trace() ** 2 / np.square(spread).sum()
        for_table = np.interp(dimensions, _TABLE_DIMENSIONS, _TABLE_BANDWIDTHS)
        width *= for_table if kind == "laplace" else _VECTOR_BANDWIDTH
        first = np.sort(np.unique((points / width).round(2), axis=0, return_index=True)[1])
        landmarks = points[first[: min(count, max(1, len(points) // 4))]]
        basis.add_kernel(kind, projection / width, landmarks / width)
