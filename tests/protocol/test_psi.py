import hashlib

import numpy as np
import pytest
from nacl import bindings as sodium

from flwr_vfl.protocol.psi import answer, blind, locate
from flwr_vfl.randomness import derive_key

HOLDER, PARTY = bytes(range(32)), bytes(range(32, 64))
PRIME = 2**255 - 19
BAD_COORDINATES = {
    "order 2": 0,
    "order 4": 1,
    "order 4 on the twist": PRIME - 1,
    "order 8": 325606250916557431795983626356110631294008115727848805560023387167927233504,
    "order 8 too": 39382357235489614581723060781553021112529911719440698176882885853963445705823,
    "on the twist": 2,
    "unreduced": PRIME + 9,
    "top bit set": 2**255 + 9,
}


def names(numbers):
    return [f"customer-{number}" for number in numbers]


def as_set(points):
    return {point.tobytes() for point in points}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (names(range(1100)), names(range(2600, 500, -2))),
        (["007", "7", "Zoë", "", "a "], ["a", "7", "", "Zoë"]),
        (["a"], ["b"]),
        ([], ["a"]),
        (["a"], []),
    ],
)
def test_exactly_the_common_ids_are_matched_to_their_rows(ours, theirs):
    reblinded, offered, order = answer(blind(ours, HOLDER), theirs, PARTY)
    positions = locate(reblinded, offered, HOLDER)
    assert positions.dtype == np.int64
    matched = [None if position == -1 else theirs[order[position]] for position in positions]
    assert matched == [row_id if row_id in theirs else None for row_id in ours]


def test_the_offer_is_the_same_for_any_order_of_the_file():
    ids, query = names(range(30)), blind(["a"], HOLDER)
    assert np.array_equal(answer(query, ids, PARTY)[1], answer(query, ids[::-1], PARTY)[1])


def test_nothing_matches_without_the_right_key():
    ids = names(range(30))
    query = blind(ids, HOLDER)
    reblinded, offered, _ = answer(query, ids, PARTY)
    assert (locate(reblinded, offered, PARTY) == -1).all()
    assert not as_set(query) & as_set(blind(ids, PARTY))
    # The two roles stay apart even if they were given one secret.
    assert not as_set(query) & as_set(answer(query, ids, HOLDER)[1])


def test_blinded_ids_are_libsodiums_points_of_prime_order():
    ids = names(range(30))
    for row_id, blinded in zip(ids, blind(ids, HOLDER), strict=True):
        digest = hashlib.sha512(b"flwr-vfl psi v1 hash to group\0" + row_id.encode()).digest()
        halves = map(sodium.crypto_core_ed25519_from_uniform, (digest[:32], digest[32:]))
        # This conversion raises for any point outside the prime-order subgroup.
        point = sodium.crypto_sign_ed25519_pk_to_curve25519(sodium.crypto_core_ed25519_add(*halves))
        scalar = derive_key(HOLDER, "psi", "label holder")
        assert blinded.tobytes() == sodium.crypto_scalarmult(scalar, point)


@pytest.mark.parametrize("coordinate", BAD_COORDINATES.values(), ids=BAD_COORDINATES)
@pytest.mark.parametrize("row", range(3))
def test_a_bad_point_is_refused_wherever_it_arrives(coordinate, row):
    good = blind(names(range(3)), HOLDER)
    bad = good.copy()
    bad[row] = list(coordinate.to_bytes(32, "little"))
    with pytest.raises(ValueError, match="A point is not"):
        answer(bad, ["a"], PARTY)
    for pair in ((bad, good), (good, bad)):
        with pytest.raises(ValueError, match="A point is not"):
            locate(*pair, HOLDER)


@pytest.mark.parametrize(
    "query", [np.ones(32, np.uint8), np.ones((2, 31), np.uint8), np.ones((2, 32), np.int64)]
)
def test_a_malformed_array_is_refused(query):
    with pytest.raises(ValueError, match="uint8 array of shape"):
        answer(query, ["a"], PARTY)
