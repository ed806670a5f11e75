"""Either side may still run the first release. A recording of that release stands in for it."""

import json
from pathlib import Path
from zipfile import ZipFile

import pandas as pd
import pytest
import torch
from flwr.app import Message

from flwr_vfl.protocol.encoding import decode
from flwr_vfl.protocol.matching import answer_query, query_fields, read_handles
from flwr_vfl.protocol.messages import Match, Matches
from flwr_vfl.protocol.wire import address, unpack
from tests.compatibility.peers import IDS, KEYS, RUNS, deployed_party, from_json, label_holder

EVERY_RUN = [pytest.param(run, marks=[pytest.mark.slow] * (run == "epoch")) for run in RUNS]


@pytest.fixture(scope="module")
def recorded():
    with ZipFile(Path(__file__).with_name("peers.zip")) as archive:
        return json.loads(archive.read("peers.json"))


def assert_same_message(content, records, run):
    """The release rejects unknown fields and arrays, and ignores any further record."""
    expected = from_json(records)
    assert content["vfl"]["protocol"] == expected["vfl"]["protocol"]
    header, expected_header = (json.loads(c["vfl"]["header"]) for c in (content, expected))
    assert header.keys() == expected_header.keys()
    # A new training chooses these digests, and the other side only repeats them.
    for field in header.keys() - (set() if run == "predict" else {"manifest", "weights"}):
        assert header[field] == expected_header[field], field
    assert set(content["vfl.arrays"]) == set(expected["vfl.arrays"])
    for name, array in content["vfl.arrays"].items():
        old = expected["vfl.arrays"][name]
        assert (array.stype, array.dtype) == (old.stype, old.dtype), name
        values = decode(old)
        # Another processor may round to the next of int8's 127 steps.
        share = 1e-4 if run == "predict" else 0.02
        tolerance = share * values.abs().max().item() if values.is_floating_point() else 0
        torch.testing.assert_close(decode(array), values, atol=tolerance, rtol=0)


@pytest.mark.parametrize("run", EVERY_RUN)
def test_a_party_answers_the_first_label_holder(recorded, stores, tmp_path, run):
    for name, exchanges in recorded[run].items():
        party = deployed_party(run, name, stores, tmp_path)
        for kind, request, reply in exchanges:
            answer = party(address(from_json(request), kind, 1))
            assert not answer.has_error(), (kind, answer.error)
            assert_same_message(answer.content, reply, run)


@pytest.mark.parametrize("run", EVERY_RUN)
def test_a_label_holder_works_with_the_first_parties(recorded, stores, tmp_path, run):
    def replaying(exchanges):
        def answer(message):
            kind, request, reply = exchanges.pop(0)
            assert message.metadata.message_type == kind
            assert_same_message(message.content, request, run)
            return Message(from_json(reply), reply_to=message)

        return answer

    scripts = [list(exchanges) for exchanges in recorded[run].values()]
    result = label_holder(run, [replaying(script) for script in scripts], stores, tmp_path)
    assert not any(scripts)
    if run == "predict":
        expected = json.loads((stores / "binary-own-features.json").read_text())["predictions"]
        pd.testing.assert_frame_equal(result, pd.DataFrame(expected), check_dtype=False, atol=1e-4)
    else:
        assert [party["matched"] for party in result["parties"].values()] == [150] * len(scripts)


def test_private_matching_finds_the_same_rows_on_either_side(recorded):
    request, reply, rows = recorded["private"]
    request, reply = unpack(Match, from_json(request)), unpack(Matches, from_json(reply))
    ids, key = IDS["label holder"], KEYS["label holder"]
    assert torch.equal(query_fields(ids, "private", key)["blinded"], request.blinded)
    handles = read_handles(reply, len(ids), "private", key).tolist()
    assert [IDS["party"][rows[h]] if h >= 0 else None for h in handles] == [
        "007",
        None,
        None,
        "x y",
    ]

    answer, order = answer_query(request, IDS["party"], KEYS["party"])
    assert torch.equal(answer.reblinded, reply.reblinded)
    assert torch.equal(answer.offered, reply.offered)
    assert order.tolist() == rows
