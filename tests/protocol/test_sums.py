import io
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from flwr_vfl.protocol.lattice import SLOTS, CiphertextError, SecretKey
from flwr_vfl.protocol.sums import GRADIENT_STEPS, ROW_NORM, MaskedSums, SumsShape, round_rows

KEY = bytes(32)


def example(rows, width, outputs):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, width)).astype(np.float32)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    return features, rng.integers(-GRADIENT_STEPS, GRADIENT_STEPS, (rows, outputs))


def test_encrypted_sums_equal_plain_ones_across_blocks_chunks_and_outputs():
    features, gradient = example(SLOTS + 300, 70, 2)
    shape = SumsShape(*gradient.shape)
    key, sums = SecretKey(shape.bits), MaskedSums(shape, 70, KEY, "model")
    reply = sums.encrypted(features.__getitem__, key.encrypt(gradient), b"digest")
    masked = key.decrypt(reply, sums.count, 2)
    assert np.array_equal(masked, sums.plain(features.__getitem__, gradient, b"digest"))
    exact = features.T @ gradient / GRADIENT_STEPS
    assert np.abs(sums.unmask(masked, b"digest") - exact).max() < 0.15 < exact.std()


def test_the_label_holder_sees_uniform_numbers_that_differ_with_the_gradient_and_the_model():
    from scipy.stats import kstest

    features, gradient = example(50, 640, 1)
    shape = SumsShape(50, 1)
    seen = [
        MaskedSums(shape, 640, KEY, model).plain(features.__getitem__, gradient, digest)
        for model, digest in [("a", b"1"), ("a", b"2"), ("b", b"1")]
    ]
    for numbers in (seen[0], seen[1] - seen[0], seen[2] - seen[0]):
        assert kstest(numbers.ravel() % shape.modulus / shape.modulus, "uniform").pvalue > 0.01


def test_the_largest_sum_fits_the_modulus_at_the_most_rows():
    shape = SumsShape(10**7, 1)
    rows = len(shape.summed)
    signs = np.resize([1, -1], (rows, 1))
    features, gradient = signs.astype(np.float32), signs * (GRADIENT_STEPS // 2)
    key, sums = SecretKey(shape.bits), MaskedSums(shape, 1, KEY, "model")
    reply = sums.encrypted(features.__getitem__, key.encrypt(gradient), b"")
    found = sums.unmask(key.decrypt(reply, sums.count, 1), b"")
    assert found.item() == pytest.approx(rows * 63 / GRADIENT_STEPS, rel=0.01)


@settings(derandomize=True, deadline=None)
@given(arrays(np.float32, (3, 64), elements=st.floats(width=32)))
def test_no_row_is_rounded_beyond_the_bound(features):
    with np.errstate(all="ignore"):
        rounded = round_rows(features).astype(int)
    assert np.square(rounded).sum(1).max() <= ROW_NORM**2


def with_entry(content, name, change):
    changed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(changed, "w") as new:
        for entry in old.namelist():
            new.writestr(entry, change(old) if entry == name else old.read(entry))
    return changed.getvalue()


def claiming_endless_keys(archive):
    """An uncompressed set of Galois keys that says it has 2 ** 40 of them."""
    body = bytes(32) + (2**40).to_bytes(8, "little")
    return archive.read("galois")[:5] + bytes(3) + (16 + len(body)).to_bytes(8, "little") + body


def with_many_keys(archive):
    key, path = SecretKey(SumsShape(20, 1).bits), Path(tempfile.mkdtemp(), "galois")
    key._keys.create_galois_keys([3, 9, pow(3, 8, 2 * SLOTS)]).save(str(path))
    return path.read_bytes()


DAMAGE = {
    "three keys": lambda content: with_entry(content, "galois", with_many_keys),
    "cut short": lambda content: content[: len(content) // 2],
    "oversized": lambda content: content + bytes(2**24),
    "no archive": lambda content: b"\xff" * 1000,
    "garbled": lambda c: with_entry(c, "0", lambda old: old.read("0")[:64] + bytes(9000)),
    "a key as a ciphertext": lambda c: with_entry(c, "galois", lambda old: old.read("0")),
    "endless keys": lambda content: with_entry(content, "galois", claiming_endless_keys),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_ciphertext_is_refused(damage):
    features, gradient = example(20, 3, 1)
    shape = SumsShape(20, 1)
    content = DAMAGE[damage](SecretKey(shape.bits).encrypt(gradient))
    with pytest.raises(CiphertextError):
        MaskedSums(shape, 3, KEY, "model").encrypted(features.__getitem__, content, b"")
