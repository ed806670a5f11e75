"""What the label holder does about each single thing that can go wrong with a party."""

import shutil
import threading

import pytest
from flwr.app import Error, Message

from flwr_vfl import Predictor, VflError, predict_on_grid
from flwr_vfl.clients.polling import PollingApp
from flwr_vfl.errors import PartyError
from flwr_vfl.protocol import envelope
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.simulation.job import strategy_of
from tests.deployment.network import Killed, Network
from tests.federations import make_job, tables, write


@pytest.fixture
def network(tmp_path, monkeypatch, quick):
    keys = write(tables(80, ("a", "b")), tmp_path)
    return Network(make_job(keys, tmp_path / "out", defense="none"), monkeypatch)


def train(network, rounds=2, evaluate_fn=None, **settings):
    strategy = strategy_of(network.job.model_copy(update=settings))
    strategy.settings = strategy.settings.simulated(encrypts=False)
    strategy.start(network, num_rounds=rounds, evaluate_fn=evaluate_fn)
    return strategy.metrics


def predict(network, **settings):
    job = network.job
    rows = tables(80)["labels"][["id"]]
    return predict_on_grid(
        network, store=job.out / "server", rows=rows, matching="plain", **settings
    )


def before(network, kind, action):
    """Do `action` once, when the first message of this kind is on its way to the party b."""

    def on_request(message):
        if message.metadata.message_type == kind and network.party_of(message) == "b":
            del network.on_request
            action(message.metadata.dst_node_id)
        network.answer(message)

    network.on_request = on_request


def kill_server(node):
    raise Killed


def test_a_node_that_is_back_between_two_polls_is_not_waited_for(network):
    before(network, envelope.STEP, lambda node: network.kill(node, back_after=30, same_id=True))
    assert train(network)["parties"]["b"]["in_model"]
    assert network.now < 60


def test_a_lost_party_stops_the_training_with_its_name_and_a_checkpoint(network):
    before(network, envelope.STEP, network.kill)
    with pytest.raises(PartyError, match=r"party 'b': it went offline.* 300 s.*run it again"):
        train(network)
    assert 300 < network.now < 400
    network.start("b")
    network.sent.clear()
    assert train(network)["parties"]["b"]["in_model"]
    assert envelope.START not in {message.metadata.message_type for message in network.sent}


@pytest.mark.parametrize("defense", ["none", "rvfr"])
@pytest.mark.parametrize("kind", [envelope.HELLO, envelope.START, envelope.STEP, envelope.FINISH])
@pytest.mark.slow
def test_if_allowed_the_training_goes_on_without_a_party_and_says_so(network, kind, defense):
    before(network, kind, network.kill)
    metrics = train(network, continue_without=True, defense=defense)
    assert any("trained without 'b'" in note for note in metrics["notes"])
    assert [name for name, party in metrics["parties"].items() if party["in_model"]] == ["a"]
    assert predict(network)["probability"].nunique() > 1


def test_a_party_that_was_given_up_stays_out_after_a_resumption(network):
    before(network, envelope.START, network.kill)
    with pytest.raises(Killed):
        train(network, evaluate_fn=lambda number, arrays: kill_server(None), continue_without=True)
    network.start("b")
    assert not train(network)["parties"]["b"]["in_model"]


def test_the_last_party_is_never_given_up(network):
    before(network, envelope.STEP, lambda node: [network.kill(n) for n in (100, 101)])
    with pytest.raises(PartyError, match="Cannot go on without the party"):
        train(network, continue_without=True)


@pytest.mark.slow
def test_a_party_lost_in_a_prediction_is_named_in_every_row(network):
    train(network)
    before(network, envelope.LOOKUP, network.kill)
    frame = predict(network, optional=["b"])
    assert frame[["missing", "failed", "suspects"]].drop_duplicates().to_numpy().tolist() == [
        ["b", "b", ""]
    ]
    with pytest.raises(PartyError, match=r"party 'b'.*too few to tell.*'optional'"):
        predict(network)
    with pytest.raises(PartyError, match="party 'b'"):
        predict(network, continue_without=False)


def test_a_changed_file_is_refused_by_name_and_resumes_once_restored(network):
    file = network.job.parties["b"].data
    original = file.read_text()
    before(network, envelope.STEP, lambda node: file.write_text(original + "x,1,2,3,4\n"))
    with pytest.raises(PartyError, match="party 'b' refused: its data changed"):
        train(network, continue_without=True)
    file.write_text(original)
    assert train(network)["parties"]["b"]["in_model"]


@pytest.mark.slow
def test_a_store_from_another_training_is_refused_by_name(network, tmp_path, monkeypatch):
    store = network.job.out / "parties" / "b"
    train(network)
    store.rename(tmp_path / "first")
    before(network, envelope.STEP, kill_server)
    with pytest.raises(Killed):
        train(network, model="second")
    with pytest.raises(PartyError, match="party 'b' refused: its store lacks this model"):
        predict(network)
    shutil.rmtree(store)
    (tmp_path / "first").rename(store)
    with pytest.raises(PartyError, match="party 'b' refused: its store lacks this model"):
        train(network, model="second")


def test_a_store_with_another_secret_is_refused_by_name(network):
    train(network)
    stores = network.job.out / "parties"
    shutil.copy(stores / "a" / "secret.safetensors", stores / "b")
    with pytest.raises(PartyError, match="party 'b' differs: its store is from another model"):
        predict(network)
    assert set(predict(network, without=["b"])["missing"]) == {"b"}


@pytest.mark.slow
def test_a_checkpoint_resumes_only_the_same_job(network):
    before(network, envelope.STEP, kill_server)
    with pytest.raises(Killed):
        train(network)
    with pytest.raises(VflError, match=r"other settings \(learning_rate, rounds\)"):
        train(network, rounds=3, learning_rate=0.1)
    labels = network.job.labels
    original = labels.read_text()
    labels.write_text(original.replace("00000,1", "00000,0"))
    with pytest.raises(VflError, match="other labels"):
        train(network)
    labels.write_text(original)
    assert train(network, patience=5)["rows"] == 80


@pytest.mark.parametrize("code", [Refusal.FAILED, Refusal.BAD_DATA, 2])
def test_the_text_of_a_partys_error_is_never_shown(network, code, caplog):
    def on_request(message):
        if message.metadata.message_type == envelope.HELLO or network.party_of(message) == "a":
            return network.answer(message)
        return network.on_reply(Message(Error(int(code), "CELL VALUE"), reply_to=message))

    network.on_request = on_request
    with pytest.raises(PartyError, match="party 'b'") as caught:
        train(network, patience=5)
    assert "CELL VALUE" not in str(caught.value) + caplog.text


def test_a_reply_after_the_timeout_still_counts(network):
    def on_request(message):
        is_step = message.metadata.message_type == envelope.STEP
        network.later(30 * is_step, network.answer, message)

    network.on_request = on_request
    strategy = strategy_of(network.job)
    strategy.settings = strategy.settings.simulated(encrypts=False)
    strategy.start(network, timeout=20)
    assert strategy.metrics["parties"]["b"]["in_model"]
    steps = {
        m.metadata.message_id for m in network.sent if m.metadata.message_type == envelope.STEP
    }
    assert len(steps) > 6
    assert len(steps & set(network._replies)) < 3


def test_a_message_lives_as_long_as_it_is_waited_for(network):
    strategy_of(network.job).start(network, num_rounds=1, timeout=200_000)
    assert min(message.metadata.ttl for message in network.sent) > 200_000


def test_a_message_that_a_proxy_refuses_is_called_too_large(network):
    push = network.push_messages
    network.push_messages = lambda m: [] if m[0].metadata.message_type == envelope.STEP else push(m)
    with pytest.raises(PartyError, match=r"party 'a' was refused as too large \(HTTP 413\)"):
        train(network)
    assert network.now < 10


def serving(network, name, gate=None):
    """Put a party behind `PollingApp`, as ``flwr-vfl serve`` does. Its steps wait for `gate`."""
    node = network.nodes[network.node_of(name)]
    app = node.app

    def slow(message, context):
        if gate and message.metadata.message_type == envelope.STEP:
            gate.wait()
        return app(message, context)

    node.app = PollingApp(slow, seconds=0.01)


def test_a_dead_serve_is_noticed_in_minutes_though_its_node_lives(network):
    serving(network, "b")

    def on_request(message):
        is_step = message.metadata.message_type == envelope.STEP
        if dead or (is_step and network.party_of(message) == "b"):
            dead.append(message)
        if message not in dead or network.party_of(message) == "a":
            network.answer(message)

    dead, network.on_request = [], on_request
    with pytest.raises(PartyError, match="party 'b': it went silent, so its 'flwr-vfl serve'"):
        train(network, patience=60)
    assert network.now < 240


def test_a_serve_that_is_only_slow_is_waited_for_and_asked_once_a_step(network, caplog):
    serving(network, "b", gate := threading.Event())
    network.later(1500, gate.set)
    network.on_request = lambda message: network.later(45, network.answer, message)
    assert train(network, rounds=1, patience=60)["parties"]["b"]["in_model"]
    kinds = [m.metadata.message_type for m in network.sent if network.party_of(m) == "b"]
    assert (kinds.count(envelope.STEP), kinds.count(envelope.POLL) > 20) == (3, True)
    assert "Looking for it again" not in caplog.text


@pytest.mark.parametrize("same_id", [False, True])
@pytest.mark.slow
def test_a_predictor_takes_back_a_party_that_it_went_without(network, same_id):
    train(network)
    predictor = Predictor.on_grid(network, store=network.job.out / "server", optional="b")
    whole = predictor.predict(["00001"])
    network.kill(node := network.node_of("b"))
    assert predictor.predict(["00001"])["missing"].tolist() == ["b"]
    network.start("b", node if same_id else None)
    assert predictor.predict(["00001"]).equals(whole)
