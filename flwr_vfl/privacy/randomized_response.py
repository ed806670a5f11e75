"""k-ary randomised response, which makes each label ε-locally differentially private."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from flwr_vfl.privacy.keystream import keyed_uniform
from flwr_vfl.randomness import derive_key


def keep_probability(classes: int, epsilon: float) -> float:
    """Return ``exp(ε) / (exp(ε) + classes - 1)``, the chance that a label comes out as it was."""
    if classes < 2 or not epsilon >= 0:
        raise ValueError("Randomised response needs at least two classes and epsilon >= 0.")
    return 1 / (1 + (classes - 1) * math.exp(-epsilon))


def flip_labels(
    labels: NDArray[np.int64], ids: Sequence[str], classes: int, epsilon: float, key: bytes
) -> NDArray[np.int64]:
    """Return noisy labels, each at most ``exp(ε)`` times likelier under one truth than another.

    The key and a row's id decide whether its label is replaced by a uniformly drawn class, and
    by which. So repeating a training spends no more privacy, and flipping twice equals flipping
    once. Another `epsilon` draws afresh, and the two budgets add. Use a new key after editing
    labels: whoever sees a flipped label change knows that it was not replaced.

    Parameters
    ----------
    labels : ndarray
        ``[n]``, class indices from 0 to ``classes - 1``.
    ids : Sequence[str]
        One id for each label.
    classes : int
        The number of classes.
    epsilon : float
        The privacy budget of one label.
    key : bytes
        The label holder's secret, 32 bytes.
    """
    keep = keep_probability(classes, epsilon)
    if labels.shape != (len(ids),):
        raise ValueError(f"Got {len(ids)} ids for labels of shape {labels.shape}.")
    if ((labels < 0) | (labels >= classes)).any():
        raise ValueError(f"Labels must be class indices from 0 to {classes - 1}.")
    # With the same draws at two values of ε, every disagreement would reveal a true label.
    key = derive_key(key, "label flips", int(classes), float(epsilon).hex())
    coins, draws = keyed_uniform(key, (row_id.encode() for row_id in ids), 2).numpy().T
    # A replacement draws the true class again one time in `classes`.
    replaced = coins < (1 - keep) * classes / (classes - 1)
    return np.where(replaced, (draws * classes).astype(np.int64), labels)
