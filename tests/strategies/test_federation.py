"""What the label holder does about each single thing that can go wrong with a party."""

import shutil

import pytest
from flwr.app import Error, Message

from flwr_vfl import VflError, predict_on_grid
from flwr_vfl.errors import PartyError
from flwr_vfl.jobs.job import strategy_of
from flwr_vfl.protocol import envelope
from flwr_vfl.protocol.refusals import Refusal
from tests.deployment.network import Killed, Network
from tests.federations import make_job, tables, write


@pytest.fixture
def network(tmp_path, monkeypatch, quick):
    keys = write(tables(80, ("a", "b")), tmp_path)
    return Network(make_job(keys, tmp_path / "out", defense="none"), monkeypatch)


def train(network, rounds=2, **settings):
    strategy = strategy_of(network.job.model_copy(update=settings))
    strategy.start(network, num_rounds=rounds)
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
def test_if_allowed_the_training_goes_on_without_a_party_and_says_so(network, kind, defense):
    before(network, kind, network.kill)
    metrics = train(network, continue_without=True, defense=defense)
    assert any("trained without 'b'" in note for note in metrics["notes"])
    assert [name for name, party in metrics["parties"].items() if party["in_model"]] == ["a"]
    assert predict(network)["probability"].nunique() > 1


def test_a_party_that_was_given_up_stays_out_after_a_resumption(network):
    def interrupt(number, arrays):
        if number == 1:
            raise Killed

    before(network, envelope.STEP, network.kill)
    job = network.job.model_copy(update={"continue_without": True})
    with pytest.raises(Killed):
        strategy_of(job).start(network, num_rounds=2, evaluate_fn=interrupt)
    network.start("b")
    assert not train(network)["parties"]["b"]["in_model"]


def test_the_last_party_is_never_given_up(network):
    before(network, envelope.STEP, lambda node: [network.kill(n) for n in (100, 101)])
    with pytest.raises(PartyError, match="Cannot go on without the party"):
        train(network, continue_without=True)


def test_a_party_lost_in_a_prediction_is_named_in_every_row(network):
    train(network)
    before(network, envelope.PREDICT, network.kill)
    frame = predict(network)
    assert (set(frame["missing"]), set(frame["suspects"])) == ({"b"}, {""})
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
