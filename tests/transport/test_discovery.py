"""Which node is which party."""

import pytest
from flwr.app import Message
from flwr.clientapp import ClientApp

from flwr_vfl import party_app
from flwr_vfl.errors import PartyError
from flwr_vfl.protocol.envelope import seal
from flwr_vfl.protocol.messages import Hello
from flwr_vfl.transport.federation import Federation
from flwr_vfl.transport.settings import Connection
from tests.deployment.network import Network
from tests.federations import make_job, tables


@pytest.fixture
def network(tmp_path, monkeypatch):
    return Network(make_job(tables(20, ("a", "b")), tmp_path), monkeypatch)


def gather(network, **settings):
    """Return the node that each party's requests would go to."""
    federation = Federation(network, ["a", "b"], Connection(**settings), timeout=3600)
    federation.gather()
    messages = federation.address(dict.fromkeys("ab", Hello()), "lossless")
    return [message.metadata.dst_node_id for message in messages]


def greeting_app(name, protocol=2):
    app = ClientApp()

    @app.query("vfl_hello")
    def greet(message, context):
        content = seal({"party": name}, {})
        content["vfl"]["protocol"] = protocol
        return Message(content, reply_to=message)

    return app


def test_unrelated_nodes_are_passed_over(network):
    network.start("no party", app=party_app())
    network.start("another job's", app=greeting_app("c"))
    network.start("a later version's", app=greeting_app("d", protocol=1))
    network.kill(network.start("silent", app=party_app()))
    assert gather(network) == [100, 101]
    assert network.now < 15


def test_a_party_that_comes_late_is_waited_for(network):
    network.kill(101, back_after=200)
    assert gather(network) == [100, 102]


def test_a_party_that_never_comes_is_named(network):
    network.kill(101)
    with pytest.raises(PartyError, match="party 'b': no node took its name within 90 s"):
        gather(network, patience=90)


@pytest.mark.parametrize("delay", [0, 5])
def test_two_nodes_with_one_name_are_refused(network, delay):
    twin = network.start("b")
    network.on_request = lambda message: network.later(
        delay * (message.metadata.dst_node_id == twin), network.answer, message
    )
    with pytest.raises(PartyError, match="Two nodes claim to be the party 'b': 101 and 102"):
        gather(network)


def test_a_restarted_node_is_no_rival_of_its_dead_self(network):
    network.start("b")
    deliver = network.on_reply

    def die_after_answering(reply):
        deliver(reply)
        if reply.metadata.src_node_id == 101:
            network.kill(101)

    network.on_reply = die_after_answering
    assert gather(network) == [100, 102]


def test_a_pinned_name_is_only_its_own_nodes(network, caplog):
    genuine = network.start("b")
    assert gather(network, pins={"b": genuine}) == [100, genuine]
    assert "Refused node 101: 'b' is pinned to another node" in caplog.text
    network.kill(genuine)
    with pytest.raises(PartyError, match="party 'b': no node took its name"):
        gather(network, pins={"b": genuine})


def test_a_pinned_node_cannot_take_a_name_that_is_not_pinned(network, caplog):
    with pytest.raises(PartyError, match="party 'b': no node took its name"):
        gather(network, pins={"c": 101})
    assert "Refused node 101 as 'b': it is pinned to another name" in caplog.text


def test_with_every_name_pinned_no_other_node_hears_of_the_run(network):
    network.start("bystander", app=party_app())
    assert gather(network, pins={"a": 100, "b": 101}) == [100, 101]
    assert {message.metadata.dst_node_id for message in network.sent} == {100, 101}


def test_a_party_on_another_protocol_version_is_refused_by_name(network):
    network.start("b", 101, greeting_app("b", protocol=1))
    with pytest.raises(
        PartyError, match=r"party .b. speaks protocol version 1, not 2\. It must upgrade"
    ):
        gather(network)
