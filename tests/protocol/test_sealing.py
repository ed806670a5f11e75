import numpy as np
import pytest
import torch

from flwr_vfl.protocol.encoding import pack_rows, unpack_rows
from flwr_vfl.protocol.envelope import compact, verify
from flwr_vfl.protocol.messages import Embeddings
from flwr_vfl.protocol.sealing import Query, SealedTable, TableKey, input_of
from flwr_vfl.protocol.wire import pack, unpack

# RFC 9497, appendix A.1.2: ristretto255-SHA512 in the verifiable mode.
STANDARD = TableKey(b"\xa3" * 32, b"test key")
PUBLIC = "c803e2cc6b05fc15064549b5920659ca4a77b2cca6f04f6b357009335476ad4e"
VECTORS = [
    (
        "00",
        "863f330cc1a1259ed5a5998a23acfd37fb4351a793a5b3c090b642ddc439b945",
        "aa8fa048764d5623868679402ff6108d2521884fa138cd7f9c7669a9a014267e",
        "b58cfbe118e0cb94d79b5fd6a6dafb98764dff49c14e1770b566e42402da1a7d"
        "a4d8527693914139caee5bd03903af43a491351d23b430948dd50cde10d32b3c",
    ),
    (
        "5a" * 17,
        "cc0b2a350101881d8a4cba4c80241d74fb7dcbfde4a61fde2f91443c2bf9ef0c",
        "60a59a57208d48aca71e9e850d22674b611f752bed48b36f7a91b372bd7ad468",
        "8a9a2f3c7f085b65933594309041fc1898d42d0858e59f90814ae90571a6df60"
        "356f4610bf816f27afdd84f47719e480906d27ecd994985890e5f539e7ea74b6",
    ),
]
IDS = [f"customer {n}" for n in range(50)]
ROWS = np.random.default_rng(0).integers(256, size=(50, 12), dtype=np.uint8)


def secrets_of(key, ids):
    query = Query([input_of(id_) for id_ in ids])
    return query.finalize(key.evaluate(query.blinded), key.public)


@pytest.mark.parametrize(("value", "blinded", "evaluated", "output"), VECTORS)
def test_the_standards_vectors(value, blinded, evaluated, output):
    assert STANDARD.public == PUBLIC
    assert STANDARD.output(bytes.fromhex(value)).hex() == output
    answer = STANDARD.evaluate(np.frombuffer(bytes.fromhex(blinded), np.uint8)[None])
    assert evaluated in answer.tobytes().hex()
    query = Query([bytes.fromhex(value)])
    assert query.finalize(STANDARD.evaluate(query.blinded), PUBLIC).tobytes().hex() == output


def test_asked_rows_open_across_batches_and_unknown_ids_find_nothing(monkeypatch):
    monkeypatch.setattr("flwr_vfl.protocol.sealing._BATCH", 2)
    key = TableKey(bytes(32))
    table = SealedTable(key.seal(IDS, ROWS))
    held, rows = table.open(secrets_of(key, [IDS[7], "stranger", IDS[0], "é" * 70_000, IDS[49]]))
    assert held.tolist() == [True, False, True, False, True]
    assert (rows == ROWS[[7, 0, 49]]).all()
    assert not SealedTable(key.seal([], ROWS[:0])).open(secrets_of(key, IDS[:1]))[0].any()


def test_one_ids_secret_opens_no_other_row_and_nothing_under_another_key():
    key = TableKey(bytes(32))
    sealed, (secret,) = key.seal(IDS, ROWS), secrets_of(key, IDS[:1])
    assert not any(row.tobytes()[:6] in sealed.tobytes() for row in ROWS)
    with_every_tag = np.hstack([sealed[:, :16], np.tile(secret[16:], (len(IDS), 1))])
    _, rows = SealedTable(sealed).open(with_every_tag)
    assert [row.tolist() for row in rows if (row != 255).any()] == [ROWS[0].tolist()]
    assert not SealedTable(sealed).open(secrets_of(TableKey(b"\1" * 32), IDS))[0].any()


def test_blinded_ids_never_repeat_and_their_bits_do_not_tell_two_ids_apart():
    first, second = (Query([input_of(id_)] * 400).blinded for id_ in IDS[:2])
    assert len(np.unique(np.vstack([first, second]), axis=0)) == 800
    shares = [np.unpackbits(points, axis=1).mean(0) for points in (first, second)]
    # Seven standard errors, since the library's randomness cannot be seeded.
    assert np.abs(shares[0] - shares[1]).max() < 7 * (0.5 / 400) ** 0.5


def test_an_answer_under_another_key_or_for_another_query_is_refused():
    key, query = TableKey(bytes(32)), Query([b"a", b"b"])
    good, other = key.evaluate(query.blinded), key.evaluate(Query([b"a", b"b"]).blinded)
    for answer in (STANDARD.evaluate(query.blinded), other, good[:-32], np.full_like(good, 255)):
        with pytest.raises(ValueError):  # noqa: PT011
            query.finalize(answer, key.public)
    for public in ("00" * 32, "ab" * 8):
        with pytest.raises(ValueError):  # noqa: PT011
            query.finalize(good, public)
    for points in (np.zeros((1, 32), np.uint8), np.full((1, 32), 255, np.uint8), ROWS):
        with pytest.raises(ValueError):  # noqa: PT011
            key.evaluate(points)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_row_carries_its_embedding_unrounded_and_further_bytes(dtype):
    embeddings = torch.randn(50, 3, dtype=dtype, generator=torch.Generator().manual_seed(0))
    precision, rows = pack_rows(embeddings, torch.from_numpy(ROWS))
    values, extra = unpack_rows(rows.numpy(), 3, precision)
    assert (values == embeddings.numpy()).all()
    assert (extra == ROWS).all()


@pytest.mark.parametrize(("rows", "records"), [(0, 1), (3, 1), (5000, 2)])
def test_only_a_small_message_is_compacted_and_reads_the_same(rows, records):
    values = torch.arange(rows * 4.0).view(rows, 4)
    content = compact(pack(Embeddings(width=4, embeddings=values)))
    assert len(content) == records
    assert unpack(Embeddings, content).embeddings.equal(values)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("layouts", text) for text in (7, "[", '{"embeddings": 3}', '{"e": ["a", ["b"], "c"]}')),
        *(("data", data) for data in (b"", [], ["text"], [b"other"], [bytes(2**17)])),
    ],
)
def test_a_damaged_compact_message_is_refused(key, value):
    content = compact(pack(Embeddings(width=1, embeddings=torch.ones(1, 1))))
    content["vfl"][key] = value
    with pytest.raises(ValueError):  # noqa: PT011
        verify(content)
