from random import Random

import pytest
import torch
from flwr.app import Message, RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto

from flwr_vfl.protocol.encoding import encode
from flwr_vfl.protocol.envelope import ProtocolVersionError, seal
from flwr_vfl.protocol.messages import Embeddings, Greeting
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.protocol.wire import address, pack, unpack
from tests.deployment.network import damaged

REPLY = Embeddings(width=2, embeddings=torch.tensor([[1.0, -2.0], [0.5, 0.25]]), weights="ab" * 16)


def test_a_payload_survives_flowers_serialisation():
    found = unpack(Embeddings, recorddict_from_proto(recorddict_to_proto(pack(REPLY))))
    assert (found.width, found.weights, found.validation) == (2, REPLY.weights, None)
    assert torch.equal(found.embeddings, REPLY.embeddings)


def test_any_damage_is_noticed():
    message, random = address(pack(REPLY, "int8"), "train", 7), Random(0)
    for _ in range(200):
        with pytest.raises(ValueError, match=r"wrong checksum|not a flwr_vfl message"):
            unpack(Embeddings, damaged(message, random).content)


def test_a_swapped_shape_is_noticed():
    content = pack(REPLY)
    content["vfl.arrays"]["embeddings"].shape = (4, 1)
    with pytest.raises(ValueError, match="wrong checksum"):
        unpack(Embeddings, content)


@pytest.mark.parametrize(
    "content",
    [
        RecordDict(),
        seal({}, {}),
        seal({"party": "a", "path": "/etc"}, {}),
        seal({"party": "a"}, {"extra": encode(torch.zeros(1), "lossless")}),
        seal({"party": "a" * 5000}, {}),
        seal({"party": "../a"}, {}),
        seal({"party": "a\n"}, {}),
        seal({"party": "a|b"}, {}),
    ],
)
def test_anything_but_the_expected_payload_is_refused(content):
    with pytest.raises(ValueError):  # noqa: PT011
        unpack(Greeting, content)


def test_another_version_is_told_from_damage_and_only_a_number_is_quoted():
    content = pack(Greeting(party="a"))
    content["vfl"]["protocol"] = 3
    with pytest.raises(ProtocolVersionError, match=r"version 3, not 2\. This side must upgrade"):
        unpack(Greeting, content)
    content["vfl"]["protocol"] = "the sender's text"
    with pytest.raises(ValueError, match=r"^no protocol version$"):
        unpack(Greeting, content)


@pytest.mark.parametrize("refusal", Refusal)
def test_a_refusal_is_its_code_and_a_fixed_sentence(refusal):
    reply: Message = refusal.reply_to(address(RecordDict(), "train", 7))
    assert not reply.has_content()
    assert (reply.error.code, reply.error.reason) == (refusal, refusal.sentence)
