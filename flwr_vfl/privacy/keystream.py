"""Secret random numbers, drawn from a whole key with SHAKE-256.

Torch's CPU generator keeps 32 bits of a seed, few enough for an adversary to try them all.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def keyed_uniform(key: bytes, messages: Iterable[bytes], count: int) -> Tensor:
    """Return `count` draws from the open interval (0, 1) for each message.

    Parameters
    ----------
    key : bytes
        32 bytes from `derive_key`. The fixed length keeps key and message apart.
    messages : Iterable[bytes]
        Each names a stream that is independent of the others.
    count : int
        How many numbers to draw from each stream.

    Returns
    -------
    Tensor
        ``[messages, count]``, float64, on the CPU, the same on every machine.
    """
    streams = [hashlib.shake_256(key + message).digest(8 * count) for message in messages]
    words = np.frombuffer(b"".join(streams), dtype="<u8").reshape(len(streams), count)
    # 52 bits and a half fit a float64 exactly, so neither 0 nor 1 can come out.
    return torch.from_numpy(((words >> 12) + 0.5) * 2.0**-52)


def keyed_normal(key: bytes, messages: Iterable[bytes], count: int) -> Tensor:
    """Return standard normal draws ``[messages, count]``. See `keyed_uniform`."""
    normal: Tensor = torch.special.ndtri(keyed_uniform(key, messages, count))
    return normal


def keyed_integers(key: bytes, message: bytes, count: int, bound: int) -> NDArray[np.int64]:
    """Return `count` draws that are exactly uniform below `bound`. See `keyed_uniform`."""
    stream, drawn = hashlib.shake_256(key + message), count + 8
    while True:
        words = np.frombuffer(stream.digest(8 * drawn), dtype="<u8") >> 1
        if len(fair := words[words < 2**63 // bound * bound]) >= count:
            return np.asarray(fair[:count] % bound, np.int64)
        drawn *= 2
