"""Diffie-Hellman private set intersection on Curve25519, in one exchange.

With H a hash to the prime-order group, a the label holder's scalar and b a party's:

1. `blind`: the label holder sends ``a H(x)`` for each of its ids.
2. `answer`: the party returns ``b a H(x)`` in the same order, and ``b H(y)`` for its own ids.
3. `locate`: the label holder computes ``a b H(y)`` and looks for equal points.

The label holder learns which of its ids the party holds, and how many ids the party has. The
party learns how many ids were asked about. This holds for sides that follow the protocol: nothing
stops a label holder from asking about guessed ids, or a party from misstating its own. Messages
made under one key can be linked to each other, so a new matching needs a new key.

All group operations are libsodium's. A point travels as its 32-byte X25519 coordinate.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import TypeVar

import numpy as np
from nacl import bindings as sodium
from nacl.exceptions import CryptoError
from numpy.typing import NDArray

from flwr_vfl.randomness import derive_key

Points = NDArray[np.uint8]
_Item = TypeVar("_Item")

_HASH_DOMAIN = b"flwr-vfl psi v1 hash to group\0"
_POINT_BYTES = 32
_CHUNK = 1024
_PRIME = 2**255 - 19
# The coordinates of the points of order 2, 4 and 8, on the curve or its twist.
_LOW_ORDER = {
    0,
    1,
    _PRIME - 1,
    325606250916557431795983626356110631294008115727848805560023387167927233504,
    39382357235489614581723060781553021112529911719440698176882885853963445705823,
}


def blind(ids: Sequence[str], key: bytes) -> Points:
    """Return the label holder's query ``[len(ids), 32]``, which serves for every party."""
    scalar = derive_key(key, "psi", "label holder")
    return _to_array(_multiply(scalar, _in_chunks(_hash_to_group, ids)))


def answer(
    query: Points, ids: Sequence[str], key: bytes
) -> tuple[Points, Points, NDArray[np.int64]]:
    """Answer a query ``[n, 32]`` as a party that holds `ids` and the secret `key`.

    Returns
    -------
    reblinded : ndarray
        ``[n, 32]``, the query under this party's key too, in the query's order.
    offered : ndarray
        ``[len(ids), 32]``, the party's blinded ids, sorted so as to hide the order of its file.
    order : ndarray
        ``[len(ids)]``: ``offered[k]`` belongs to ``ids[order[k]]``. It stays with the party.

    Raises
    ------
    ValueError
        If the query is malformed, or has a point that is off the curve or of low order.
    """
    scalar = derive_key(key, "psi", "party")
    reblinded = _multiply(scalar, _read_points(query))
    own = _multiply(scalar, _in_chunks(_hash_to_group, ids))
    order = np.array(sorted(range(len(own)), key=own.__getitem__), dtype=np.int64)
    return _to_array(reblinded), _to_array(own)[order], order


def locate(reblinded: Points, offered: Points, key: bytes) -> NDArray[np.int64]:
    """Return, for each id given to `blind` with `key`, its position in `offered` or else -1.

    Raises
    ------
    ValueError
        If either array is malformed, or has a point that is off the curve or of low order.
    """
    asked = _read_points(reblinded)
    held = _multiply(derive_key(key, "psi", "label holder"), _read_points(offered))
    positions = {point: position for position, point in enumerate(held)}
    return np.array([positions.get(point, -1) for point in asked], dtype=np.int64)


def _hash_to_group(ids: Sequence[str]) -> list[bytes]:
    """Map ids to points of prime order whose logarithms nobody knows.

    A plain hash would land on the curve or its twist, and blinding would not hide which.
    """
    ordinates = []
    for row_id in ids:
        digest = hashlib.sha512(_HASH_DOMAIN + row_id.encode()).digest()
        # One Elligator map misses much of the group. The sum of two is uniform, as in RFC 9380.
        point = sodium.crypto_core_ed25519_add(
            sodium.crypto_core_ed25519_from_uniform(digest[:32]),
            sodium.crypto_core_ed25519_from_uniform(digest[32:]),
        )
        ordinates.append(int.from_bytes(point, "little") % 2**255)
    # Edwards to Montgomery form. libsodium's own conversion would prove each point's order
    # again, which costs more than blinding it.
    return _divide([1 + y for y in ordinates], [1 - y for y in ordinates])


def _multiply(scalar: bytes, points: Sequence[bytes]) -> list[bytes]:
    return _in_chunks(lambda chunk: [sodium.crypto_scalarmult(scalar, p) for p in chunk], points)


def _read_points(array: Points) -> list[bytes]:
    if array.dtype != np.uint8 or array.ndim != 2 or array.shape[1] != _POINT_BYTES:
        raise ValueError(f"Points must be a uint8 array of shape [n, {_POINT_BYTES}].")
    return _in_chunks(_checked, [row.tobytes() for row in array])


def _checked(points: Sequence[bytes]) -> list[bytes]:
    """Return `points` if all are on the curve and none has low order.

    A small-order component may remain. It is harmless: X25519 scalars are multiples of 8.
    """
    coordinates = [int.from_bytes(point, "little") for point in points]
    if any(u >= _PRIME or u in _LOW_ORDER for u in coordinates):
        raise ValueError("A point is not canonically encoded, or has low order.")
    edwards = _divide([u - 1 for u in coordinates], [u + 1 for u in coordinates])
    try:
        # X25519 accepts the twist. Addition refuses it, and is the cheapest call that does.
        for index in range((len(edwards) + 1) // 2):
            sodium.crypto_core_ed25519_add(edwards[index], edwards[-1 - index])
    except CryptoError:
        raise ValueError("A point is not on the curve.") from None
    return list(points)


def _divide(numerators: list[int], denominators: list[int]) -> list[bytes]:
    """Return the encoded quotients in the curve's field, with one inversion for them all."""
    products = list(accumulate(denominators, lambda a, b: a * b % _PRIME, initial=1))
    inverse = pow(products.pop(), -1, _PRIME)
    quotients = []
    for index in reversed(range(len(products))):
        quotient = numerators[index] * products[index] * inverse % _PRIME
        quotients.append(quotient.to_bytes(_POINT_BYTES, "little"))
        inverse = inverse * denominators[index] % _PRIME
    return quotients[::-1]


def _in_chunks(
    work: Callable[[Sequence[_Item]], list[bytes]], items: Sequence[_Item]
) -> list[bytes]:
    """Run `work` on threads, which helps because libsodium's calls release the interpreter lock."""
    chunks = [items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK)]
    # Beyond a few threads, they only queue for the lock between calls.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        return [point for points in pool.map(work, chunks) for point in points]


def _to_array(points: list[bytes]) -> Points:
    return np.frombuffer(bytearray().join(points), dtype=np.uint8).reshape(-1, _POINT_BYTES)
