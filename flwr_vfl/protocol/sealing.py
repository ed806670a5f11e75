"""A table whose rows can be opened one id at a time, without telling its owner which.

It is a labelled private set intersection on the verifiable oblivious pseudorandom function F of
RFC 9497, suite ristretto255-SHA512, which the library ``voprf`` implements.

1. `TableKey.seal`: for each of its ids the party computes ``F(k, SHA-256(id))``, whose bytes give
   a *tag* and a *row key*. It encrypts that id's row under the row key, and sorts by tag.
2. `Query`: the label holder blinds the ids that it asks about. A blinded id is a uniformly random
   group element, whatever the id.
3. `TableKey.evaluate`: the party applies ``k`` to them, and proves that it is the table's key.
4. `Query.finalize` and `SealedTable.open`: the label holder gets F of those ids alone, finds their
   tags, and decrypts those rows.
"""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from nacl import bindings as sodium
from nacl.exceptions import CryptoError
from numpy.typing import NDArray
from voprf import ristretto

Bytes = NDArray[np.uint8]

TAG_BYTES, POINT_BYTES = 16, 32
# Of F's output: the tag, then the row key.
SECRET_BYTES = TAG_BYTES + sodium.crypto_secretbox_KEYBYTES
ROW_OVERHEAD_BYTES = TAG_BYTES + sodium.crypto_secretbox_MACBYTES

_PROOF_BYTES = 64
# One proof covers this many ids. The library holds the interpreter lock for all of them.
_BATCH = 1024
# A row key encrypts one row, once: a table is never changed, only replaced under a new key.
_NONCE = bytes(sodium.crypto_secretbox_NONCEBYTES)


class TableKey:
    """The party's key to one table, from 32 secret bytes by the standard's ``DeriveKeyPair``.

    Attributes
    ----------
    public : str
        The public key in hexadecimal digits, which is also the table's name.
    """

    def __init__(self, seed: bytes, info: bytes = b"flwr-vfl sealed table v1") -> None:
        self._evaluator = ristretto.Evaluator.from_seed(seed, info)
        self.public = self._evaluator.public_key.serialize().hex()

    def output(self, value: bytes) -> bytes:
        """Return F of one of the party's own inputs."""
        return self._evaluator.evaluate_known_input(value)

    def seal(self, ids: Sequence[str], rows: Bytes) -> Bytes:
        """Return `rows` ``[n, bytes]`` tagged and encrypted, in an order that tells nothing."""
        sealed = bytearray()
        for id_, row in zip(ids, rows, strict=True):
            secret = self.output(input_of(id_))[:SECRET_BYTES]
            sealed += secret[:TAG_BYTES]
            sealed += sodium.crypto_secretbox_easy(row.tobytes(), _NONCE, secret[TAG_BYTES:])
        table = as_rows(sealed, rows.shape[1] + ROW_OVERHEAD_BYTES)
        return table[np.argsort(tags_of(table))]

    def evaluate(self, blinded: Bytes) -> Bytes:
        """Return the answer to a query ``[n, 32]``: for each batch, a proof and its elements.

        Raises
        ------
        ValueError
            If a row is not an element of the group.
        """
        if blinded.shape[1] != POINT_BYTES:
            raise ValueError(f"a blinded id has {POINT_BYTES} bytes")
        answer = bytearray()
        for batch in _batches(len(blinded)):
            points = [ristretto.BlindedInput.deserialize(row.tobytes()) for row in blinded[batch]]
            answer += self._evaluator.evaluate_batch(points).serialize()
        return np.frombuffer(answer, np.uint8)


class Query:
    """The label holder's inputs, freshly blinded. One query can go to several parties.

    Attributes
    ----------
    blinded : ndarray
        ``[n, 32]``, all that a party gets.
    """

    def __init__(self, inputs: Sequence[bytes]) -> None:
        self._clients, points = [], bytearray()
        for value in inputs:
            client, point = ristretto.Client.blind(value)
            self._clients.append(client)
            points += point.serialize()
        self.blinded = as_rows(points, POINT_BYTES)

    def finalize(self, answer: Bytes, public: str) -> Bytes:
        """Return F of each input, ``[n, 64]``.

        Raises
        ------
        ValueError
            If `answer` is not this query's, evaluated under the key `public`.
        """
        key, outputs, at = ristretto.PublicKey.deserialize(bytes.fromhex(public)), bytearray(), 0
        for batch in _batches(len(self._clients)):
            clients = self._clients[batch]
            size = _PROOF_BYTES + POINT_BYTES * len(clients)
            if len(part := answer[at : (at := at + size)].tobytes()) != size:
                raise ValueError("the answer does not cover the query")
            proven = ristretto.VerifiableBatchOutput.deserialize(part)
            try:
                outputs += b"".join(ristretto.Client.finalize_batch(clients, proven, key))
            except BaseException as error:
                # The library reports a false proof by a Rust panic, whose class it does not export.
                if type(error).__name__ != "PanicException":
                    raise
                raise ValueError("the proof is false") from error
        return as_rows(outputs, 64)


class SortedRows:
    """Rows of bytes ``[n, bytes]`` that are sorted by their first 16, and found by them."""

    def __init__(self, rows: Bytes) -> None:
        self.rows, self._tags = rows, tags_of(rows)

    def find(self, wanted: Bytes) -> NDArray[np.intp]:
        """Return the position of the row that begins as each of `wanted` does, or -1."""
        tags = tags_of(wanted)
        if not len(self._tags):
            return np.full(len(tags), -1)
        at = np.searchsorted(self._tags, tags).clip(max=len(self._tags) - 1)
        return np.where(self._tags[at] == tags, at, -1)


class SealedTable(SortedRows):
    """What `TableKey.seal` made, at the label holder."""

    def __init__(self, rows: Bytes) -> None:
        if rows.shape[1] <= ROW_OVERHEAD_BYTES:
            raise ValueError("the table's rows are too short")
        super().__init__(rows)

    def open(self, secrets: Bytes) -> tuple[NDArray[np.bool_], Bytes]:
        """Return which of these outputs of F have a row, and those rows decrypted.

        A row that does not decrypt is all ones, which reads as NaN.
        """
        at, size = self.find(secrets), self.rows.shape[1] - ROW_OVERHEAD_BYTES
        held, opened = at >= 0, bytearray()
        keys, boxes = secrets[held, TAG_BYTES:SECRET_BYTES], self.rows[at[held], TAG_BYTES:]
        for key, box in zip(keys, boxes, strict=True):
            try:
                opened += sodium.crypto_secretbox_open_easy(box.tobytes(), _NONCE, key.tobytes())
            except CryptoError:
                opened += b"\xff" * size
        return held, as_rows(opened, size)


def input_of(id_: str) -> bytes:
    """Return the input of F for an id. The standard limits its length, and ids have no limit."""
    return hashlib.sha256(id_.encode()).digest()


def as_rows(joined: bytearray, size: int) -> Bytes:
    """Return `joined` as rows of `size` bytes."""
    return np.frombuffer(joined, np.uint8).reshape(-1, size)


def tags_of(rows: Bytes) -> NDArray[np.bytes_]:
    """Return the first 16 bytes of each row, as values that NumPy can sort and compare."""
    return np.ascontiguousarray(rows[:, :TAG_BYTES]).view(f"S{TAG_BYTES}")[:, 0]


def _batches(count: int) -> Iterator[slice]:
    return (slice(start, start + _BATCH) for start in range(0, count, _BATCH))
