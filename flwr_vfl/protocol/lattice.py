"""Sums of one side's plain features against the other's encrypted values, by BFV in SEAL.

A ciphertext packs one column's values for `SLOTS` rows. The features are multiplied in `CHUNK`
columns at a time by the diagonal method, with baby and giant steps (Halevi and Shoup, 2018). Slot
``s`` of a result then holds a part of the sum of feature ``s % CHUNK``.

SEAL reads and writes only files, and its loader can crash on bad ones. So whatever the other side
sent is first loaded by this file run as a script, which is why it imports nothing of flwr_vfl.
"""

import io
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

SLOTS, CHUNK, _STEP = 8192, 64, 8
MOST_MODULUS_BITS = 34
# 218 bits are the most that give 128-bit security at this degree. A result keeps only the first.
_PRIME_BITS = [45, 57, 57, 59]
_MOST_KEY_BYTES, _MOST_CIPHERTEXT_BYTES = 2**22, 2**18
_PROBE_SECONDS, _PROBE_BYTES = 600, 2**30


class CiphertextError(ValueError):
    """What the other side sent is damaged, too large or of the wrong kind."""


class Scheme:
    """SEAL's objects for sums modulo `modulus`, a prime of `bits` bits."""

    def __init__(self, bits: int) -> None:
        from tenseal import sealapi

        parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.BFV)
        parameters.set_poly_modulus_degree(SLOTS)
        parameters.set_coeff_modulus(sealapi.CoeffModulus.Create(SLOTS, _PRIME_BITS))
        parameters.set_plain_modulus(sealapi.PlainModulus.Batching(SLOTS, bits))
        self.seal, self.bits, self.modulus = sealapi, bits, parameters.plain_modulus().value()
        self.context = sealapi.SEALContext(parameters, True, sealapi.SEC_LEVEL_TYPE.TC128)
        self.encoder = sealapi.BatchEncoder(self.context)
        self.evaluator = sealapi.Evaluator(self.context)

    def encode(self, values: NDArray[np.integer]) -> Any:
        """Return up to `SLOTS` values, each smaller than half the modulus, as a plaintext."""
        plain = self.seal.Plaintext()
        self.encoder.encode(values.tolist(), plain)
        return plain

    def load(self, path: Path) -> Any:
        """Return the object in a file, whose name says what it is."""
        kinds = {"public": self.seal.PublicKey, "galois": self.seal.GaloisKeys}
        loaded = kinds.get(path.name, self.seal.Ciphertext)()
        loaded.load(self.context, str(path))
        return loaded


class SecretKey:
    """A new key, which lives only in memory. SEAL draws it from the operating system."""

    def __init__(self, bits: int) -> None:
        self.scheme = Scheme(bits)
        self._keys = self.scheme.seal.KeyGenerator(self.scheme.context)

    def encrypt(self, values: Integers) -> bytes:
        """Return the public keys, and the ciphertexts of `values` ``[rows, outputs]``."""
        scheme, keys = self.scheme, self._keys
        encryptor = scheme.seal.Encryptor(scheme.context, keys.secret_key())
        ciphertexts = (
            encryptor.encrypt_symmetric(scheme.encode(column))
            for start in range(0, len(values), SLOTS)
            for column in values[start : start + SLOTS].T
        )
        # The Galois element of a rotation by k slots is 3 ** k.
        galois = keys.create_galois_keys([pow(3, step, 2 * SLOTS) for step in (1, _STEP)])
        keys.create_public_key(public := scheme.seal.PublicKey())
        named = {"public": public, "galois": galois}
        return _pack(named | {str(index): each for index, each in enumerate(ciphertexts)})

    def decrypt(self, content: bytes, features: int, outputs: int) -> Integers:
        """Return the masked sums ``[features, outputs]`` in what `multiply` made."""
        scheme, chunks = self.scheme, features // CHUNK
        decryptor = scheme.seal.Decryptor(scheme.context, self._keys.secret_key())
        sums = np.empty((chunks * outputs, CHUNK), np.int64)
        with _opened(scheme, content, (), len(sums)) as folder:
            for index in range(len(sums)):
                plain = scheme.seal.Plaintext()
                decryptor.decrypt(scheme.load(folder / str(index)), plain)
                sums[index] = np.reshape(scheme.encoder.decode_int64(plain), (-1, CHUNK)).sum(0)
        by_feature = sums.reshape(chunks, outputs, CHUNK).transpose(0, 2, 1)
        return np.asarray(by_feature.reshape(features, outputs) % scheme.modulus)


def multiply(
    scheme: Scheme,
    content: bytes,
    blocks: Sequence[Callable[[], NDArray[np.int16]]],
    masks: Integers,
    shares: Callable[[int], Integers],
) -> bytes:
    """Return ciphertexts of ``featuresᵀ values + masks``, from what `SecretKey.encrypt` made.

    Parameters
    ----------
    blocks : sequence of callable
        Each returns the features of the next `SLOTS` rows, in a multiple of `CHUNK` columns.
    masks : ndarray
        ``[features, outputs]``, uniform below the modulus.
    shares : callable
        Returns `SLOTS` uniform numbers for each result. They hide how a sum is spread over slots.
    """
    evaluator, outputs = scheme.evaluator, masks.shape[1]
    # By chunk, output and giant step.
    totals: dict[tuple[int, int, int], Any] = {}
    with _opened(scheme, content, ("public", "galois"), len(blocks) * outputs) as folder:
        galois = scheme.load(folder / "galois")
        encryptor = scheme.seal.Encryptor(scheme.context, scheme.load(folder / "public"))
        for number, block in enumerate(blocks):
            files = (folder / str(number * outputs + output) for output in range(outputs))
            rotated = [_baby_steps(scheme, scheme.load(file), galois) for file in files]
            for chunk, giant, baby, diagonal in _diagonals(scheme, block()):
                for output, steps in enumerate(rotated):
                    product = scheme.seal.Ciphertext()
                    evaluator.multiply_plain(steps[baby], diagonal, product)
                    if (total := totals.setdefault((chunk, output, giant), product)) is not product:
                        evaluator.add_inplace(total, product)
        results = {}
        for index, (chunk, output) in enumerate(np.ndindex(len(masks) // CHUNK, outputs)):
            # The fresh zero hides the features from the key's owner, who knows its own randomness.
            result = scheme.seal.Ciphertext()
            encryptor.encrypt_zero(result)
            for giant in reversed(range(_STEP)):
                evaluator.rotate_rows_inplace(result, _STEP, galois)
                if (total := totals.pop((chunk, output, giant), None)) is not None:
                    evaluator.transform_from_ntt_inplace(total)
                    evaluator.add_inplace(result, total)
            slots = shares(index).reshape(-1, CHUNK)
            slots[0] = masks[chunk * CHUNK : (chunk + 1) * CHUNK, output] - slots[1:].sum(0)
            half = scheme.modulus // 2
            mask = scheme.encode((slots.ravel() + half) % scheme.modulus - half)
            evaluator.add_plain_inplace(result, mask)
            # The noise depends on the features. This shrinks it far below the rounding error.
            evaluator.mod_switch_to_inplace(result, scheme.context.last_parms_id())
            results[str(index)] = result
    return _pack(results)


def _baby_steps(scheme: Scheme, ciphertext: Any, galois: Any) -> list[Any]:
    """Return the ciphertext rotated by 0 to 7 slots, in the form that multiplies quickly."""
    steps = [ciphertext]
    for _ in range(1, _STEP):
        steps.append(scheme.seal.Ciphertext())
        scheme.evaluator.rotate_rows(steps[-2], 1, galois, steps[-1])
    for step in steps:
        scheme.evaluator.transform_to_ntt_inplace(step)
    return steps


def _diagonals(scheme: Scheme, block: NDArray[np.int16]) -> Iterator[tuple[int, int, int, Any]]:
    """Yield the chunk, the giant step, the baby step and the plaintext of each diagonal."""
    block = np.pad(block, ((0, SLOTS - len(block)), (0, 0)))
    # The slots form two halves, each of which rotates by itself.
    slots, half = np.arange(SLOTS), SLOTS // 2
    for chunk in range(block.shape[1] // CHUNK):
        features = np.ascontiguousarray(block[:, chunk * CHUNK : (chunk + 1) * CHUNK]).ravel()
        for baby in range(_STEP):
            starts = CHUNK * (slots // half * half + (slots + baby) % half)
            for giant in range(_STEP):
                diagonal = features[starts + (slots - _STEP * giant) % CHUNK]
                if diagonal.any():  # SEAL refuses to multiply by zero.
                    plain = scheme.encode(diagonal)
                    scheme.evaluator.transform_to_ntt_inplace(
                        plain, scheme.context.first_parms_id()
                    )
                    yield chunk, giant, baby, plain


def _pack(objects: dict[str, Any]) -> bytes:
    """Return SEAL's objects as an uncompressed zip file."""
    content = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(content, "w") as archive:
        for name, each in objects.items():
            each.save(str(path := Path(folder, name)))
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes())
    return content.getvalue()


@contextmanager
def _opened(scheme: Scheme, content: bytes, keys: Sequence[str], count: int) -> Iterator[Path]:
    """Yield a folder with these `keys` and `count` ciphertexts, which have been loaded once."""
    limits = dict.fromkeys(keys, _MOST_KEY_BYTES)
    limits |= dict.fromkeys(map(str, range(count)), _MOST_CIPHERTEXT_BYTES)
    if len(content) > sum(limits.values()):
        raise CiphertextError("it is larger than its ciphertexts can be")
    with tempfile.TemporaryDirectory() as folder:
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                for name, limit in limits.items():
                    entry = archive.getinfo(name)
                    if entry.compress_type != zipfile.ZIP_STORED or entry.file_size > limit:
                        raise ValueError("an entry is too large")
                    Path(folder, name).write_bytes(archive.read(entry))
            subprocess.run(
                [sys.executable, "-P", __file__, str(scheme.bits), folder],
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                capture_output=True,
                timeout=_PROBE_SECONDS,
                check=True,
            )
            yield Path(folder)
        except (
            zipfile.BadZipFile,
            subprocess.SubprocessError,
            # From the zip file, and SEAL's own for an object of another shape or level.
            EOFError,
            LookupError,
            RuntimeError,
            ValueError,
        ) as error:
            raise CiphertextError("it does not hold valid keys and ciphertexts") from error


def _probe(bits: int, folder: Path) -> None:
    """Load every file in `folder`, with a bound on the memory that one can claim."""
    scheme = Scheme(bits)
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_PROBE_BYTES, _PROBE_BYTES))
    for path in folder.iterdir():
        loaded = scheme.load(path)
        # A file is compressed, so a small one can hold any number of keys or polynomials.
        if path.name != "public" and loaded.size() != 2:
            sys.exit(1)
        if path.name == "galois" and len(loaded.data()) > SLOTS:
            sys.exit(1)


if __name__ == "__main__":
    _probe(int(sys.argv[1]), Path(sys.argv[2]))
