"""The Gaussian mechanism on embeddings: clipping, repeatable noise, and privacy accounting."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from flwr_vfl.privacy.keystream import keyed_normal
from flwr_vfl.randomness import derive_key

# Rows are hashed in float64, so a table is converted a few megabytes at a time.
_CELLS_PER_CHUNK = 2**18


def clip_norm(embeddings: Tensor, bound: float) -> Tensor:
    """Scale each row of `embeddings` ``[n, width]`` down to norm `bound`, differentiably."""
    if not bound > 0:
        raise ValueError(f"The bound on the norm must be positive, not {bound}.")
    norms: Tensor = torch.linalg.vector_norm(embeddings, dim=-1, keepdim=True)
    return embeddings / (norms / bound).clamp_min(1)


def keyed_noise(key: bytes, ids: Sequence[str], inputs: Tensor, version: str, width: int) -> Tensor:
    """Return standard normal noise that repeated requests cannot average out.

    A row's noise depends on the key, its id, its values and `version`, and never on its batch.
    Changed values or weights get new noise, since the difference of two releases would
    otherwise be free of it.

    Parameters
    ----------
    key : bytes
        The party's secret, 32 bytes.
    ids : Sequence[str]
        One id for each row.
    inputs : Tensor
        ``[n, ...]``, what the bottom model is given.
    version : str
        Identifies the weights. It must change whenever they do.
    width : int
        Width of the embeddings.

    Returns
    -------
    Tensor
        ``[n, width]`` on the device of `inputs`, and of their dtype if that is floating-point.
    """
    if len(ids) != len(inputs):
        raise ValueError(f"Got {len(ids)} ids for {len(inputs)} rows.")
    key = derive_key(key, "embedding noise", version)
    dtype = inputs.dtype if inputs.is_floating_point() else torch.get_default_dtype()
    noise = torch.empty(len(ids), width, dtype=dtype)
    columns = math.prod(inputs.shape[1:])
    chunk = max(1, _CELLS_PER_CHUNK // max(columns, width))
    for start in range(0, len(ids), chunk):
        rows = slice(start, start + chunk)
        # Equal values must hash alike: one dtype, one byte order, and -0.0 + 0.0 is 0.0.
        values = inputs[rows].detach().cpu().double().reshape(-1, columns).numpy() + 0.0
        messages = (
            hashlib.sha256(row).digest() + row_id.encode()
            for row, row_id in zip(np.ascontiguousarray(values, "<f8"), ids[rows], strict=True)
        )
        noise[rows] = keyed_normal(key, messages, width)
    return noise.to(inputs.device)


def gaussian_epsilon(clip: float, sigma: float, releases: int, delta: float) -> float:
    """Return the least ε for which the releases of one row are (ε, δ)-differentially private.

    Replacing a row moves its clipped embedding by at most ``2 * clip``, so the releases compose
    to μ-Gaussian DP with ``μ = 2 * clip * sqrt(releases) / sigma``, which converts to (ε, δ)
    without loss (Dong, Roth and Su, 2022). This takes the weights as given: what they
    learnt from a row, and pass on through the embeddings of other rows, is not covered.

    Parameters
    ----------
    clip : float
        The bound on an embedding's norm.
    sigma : float
        Standard deviation of the noise in each coordinate, in the units of `clip`.
    releases : int
        How many times the row was released with new noise.
    delta : float
        In (0, 1).
    """
    from scipy.optimize import brentq
    from scipy.special import erfcx, ndtr

    if not (clip > 0 and sigma >= 0 and releases >= 0 and 0 < delta < 1):
        raise ValueError("Expected clip > 0, sigma >= 0, releases >= 0 and 0 < delta < 1.")
    if releases == 0:
        return 0.0
    mu = 2 * clip * math.sqrt(releases) / sigma if sigma else math.inf
    if math.isinf(mu):
        return math.inf

    def excess(z: float) -> float:
        # δ(ε) - delta at ε = μ (z + μ / 2), arranged so that exp(ε) is never formed.
        return float(ndtr(-z) - math.exp(-z * z / 2) * erfcx((z + mu) / math.sqrt(2)) / 2 - delta)

    # Beyond 40 standard deviations a normal tail is below the smallest float.
    lowest = max(-mu / 2, -40)
    if excess(lowest) <= 0:
        return 0.0
    return mu * (float(brentq(excess, lowest, 40)) + mu / 2)
