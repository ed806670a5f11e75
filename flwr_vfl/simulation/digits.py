"""A federation that needs no download: scikit-learn's 8 x 8 digits, cut among parties."""

from typing import Any

import numpy as np

_CORNERS = {"nw": (0, 0), "ne": (0, 4), "sw": (4, 0), "se": (4, 4)}


def digits_job(parties: int = 4) -> dict[str, Any]:
    """Return the ``labels``, ``target`` and ``parties`` of a job. Four parties get quadrants."""
    import pandas as pd
    from sklearn.datasets import load_digits

    digits = load_digits()
    ids = np.array([f"{row:04d}" for row in range(len(digits.target))])
    if parties == len(_CORNERS):
        parts = {n: digits.images[:, r : r + 4, c : c + 4] for n, (r, c) in _CORNERS.items()}
    else:
        strips = np.array_split(digits.data, parties, axis=1)
        parts = {f"strip-{number}": strip for number, strip in enumerate(strips, 1)}
    return {
        "labels": pd.DataFrame({"id": ids, "digit": digits.target}),
        "target": "digit",
        "parties": {name: (ids, part) for name, part in parts.items()},
    }
