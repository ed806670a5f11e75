"""Live scoring over a grid whose parties, like deployed ones, remember nothing but their stores."""

import itertools
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from flwr.clientapp import ClientApp

from flwr_vfl import PartyHook, Predictor, VflError, predict, predict_on_grid, train
from flwr_vfl.clients.app import add_handlers
from flwr_vfl.clients.node import PartyNode
from flwr_vfl.clients.polling import PollingApp
from flwr_vfl.clients.settings import Party
from flwr_vfl.clients.store import Store
from flwr_vfl.protocol import envelope
from flwr_vfl.protocol.messages import Hello, Lookup, LookupReply
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.protocol.sealing import Query, SealedTable, input_of
from flwr_vfl.protocol.wire import address, pack, unpack
from flwr_vfl.simulation.runtimes.local import LocalGrid
from flwr_vfl.simulation.runtimes.threaded import ThreadedGrid
from flwr_vfl.store import storage
from flwr_vfl.transport.dispatch import _Question
from tests.federations import tables, write

KEYS = tables(120, ("a", "b"))
KEYS["labels"]["own"] = KEYS["parties"]["a"].pop("x3")
KEYS["parties"]["b"] = KEYS["parties"]["b"][:100]
ROWS = KEYS["labels"].drop(columns="y")
IDS = ROWS["id"].tolist()
NOISY = {"privacy": "moderate"}


class Sides:
    """A copy of a trained job. `settings` are each party's own, and may change between messages."""

    def __init__(self, folder, grid=LocalGrid):
        self.out, self.store = folder / "out", folder / "out" / "server"
        self.files = {name: folder / f"{name}.csv" for name in "ab"}
        self.settings = {"a": dict(NOISY), "b": {}}
        self.requests, self.replies, self.before = [], [], lambda name, message: None
        self.handlers = add_handlers(ClientApp(), self.node)
        self.grid = grid(self.answer, 2)

    def node(self, context):
        name = "ab"[context.node_config["partition-id"]]
        party = Party(data=self.files[name], **self.settings[name])
        return PartyNode(name, party, self.store_of(name))

    def answer(self, message, context):
        name = "ab"[context.node_config["partition-id"]]
        self.requests.append((name, message))
        self.before(name, message)
        self.replies.append((name, reply := self.handlers(message, context)))
        return reply

    def store_of(self, name):
        return Store(self.out / "parties" / name)

    def predictor(self, **settings):
        return Predictor.on_grid(self.grid, store=self.store, **settings)

    def sent_to(self, party):
        """Return the messages to a party since this was last called."""
        messages = [message for name, message in self.requests if name == party]
        self.requests.clear()
        return messages

    def expected(self, rows=ROWS, **settings):
        parties = {n: {"data": file, **self.settings[n]} for n, file in self.files.items()}
        return predict(self.out, parties, rows=rows, **settings)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lookups")
    keys = write(KEYS, folder)
    keys["parties"]["a"] = {"data": keys["parties"]["a"], **NOISY}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("flwr_vfl.learners.bottom._MIN_LOCAL_STEPS", 3)
        train(**keys, out=folder / "out", seed=0, rounds=1)
    return folder


@pytest.fixture
def sides(trained, tmp_path):
    return Sides(shutil.copytree(trained, tmp_path / "copy"))


@pytest.fixture
def threaded(trained, tmp_path):
    return Sides(shutil.copytree(trained, tmp_path / "copy"), ThreadedGrid)


def same(found, expected):
    pd.testing.assert_frame_equal(found, expected.reset_index(drop=True), atol=1e-5)


@pytest.mark.slow
def test_hidden_ids_get_the_answers_of_plain_ones_in_one_exchange_without_the_file(
    sides, monkeypatch
):
    expected, predictor = sides.expected(certify=True), sides.predictor(certify=True)
    same(predictor.predict(ROWS), expected)
    assert expected["missing"].tolist() == [""] * 100 + ["b"] * 20
    sides.requests.clear()
    monkeypatch.setattr("flwr_vfl.data.sources.reading.read_table", None)
    same(predictor.predict(ROWS.iloc[[110, 3]]), expected.iloc[[110, 3]])
    assert [message.metadata.message_type for message in sides.sent_to("b")] == [envelope.LOOKUP]
    sides.replies.clear()
    assert "certified" not in sides.predictor(certify=True).predict([IDS[0]], certify=False)
    assert [unpack(LookupReply, reply.content).rows for _, reply in sides.replies[2:]] == [None] * 2
    assert [list(message.content) for _, message in (sides.requests[-1], sides.replies[-1])] == [
        ["vfl"]
    ] * 2


def test_a_partys_view_is_alike_for_a_known_a_repeated_and_an_unknown_id(sides):
    predictor, store, views, points = sides.predictor(), sides.store_of("b"), [], set()
    predictor.predict(IDS[:1])
    for id_ in (IDS[0], IDS[0], IDS[5], "a stranger with a much longer id"):
        sides.requests.clear()
        offset = store.log_size
        predictor.predict([id_])
        (message,) = sides.sent_to("b")
        request = unpack(Lookup, message.content)
        points.add(request.blinded.numpy().tobytes())
        entries = [
            e | {"time": ""} for k in ("match", "release") for e in store.read_log(k, offset)
        ]
        fields = request.model_dump(exclude={"token", "blinded"})
        views.append((fields, request.blinded.shape, entries))
    assert views[1:] == views[:-1]
    assert len(points) == 4
    assert (views[0][2][0]["ids_asked"], views[0][2][1]["rows"]) == (1, 1)


def test_a_changed_file_is_used_at_once_and_the_old_table_stays_shut(sides):
    predictor = sides.predictor()
    predictor.predict(IDS[:1])
    (path,) = sides.store.glob("tables/*/train/b.rows.safetensors")
    old_fields, old = storage.load(path, "sealed table")
    request = unpack(Lookup, sides.sent_to("b")[-1].content)

    def opens_old_table():
        query = Query([input_of(IDS[7])])
        blinded = {"blinded": old["rows"].new_tensor(query.blinded), "table": old_fields["table"]}
        node = sides.node(SimpleNamespace(node_config={"partition-id": 1}))
        reply, _ = node.answer(request.model_copy(update=blinded))
        secrets = query.finalize(reply.evaluated.numpy(), reply.table)
        return SealedTable(old["rows"].numpy()).open(secrets)[0].any()

    original = sides.files["b"].read_bytes()
    sides.files["b"].write_bytes(original)
    assert opens_old_table()
    KEYS["parties"]["b"][1:].assign(x0=lambda f: -f["x0"]).to_csv(sides.files["b"], index=False)
    same(predictor.predict(ROWS), sides.expected())
    assert predictor.predict(ROWS[:1])["missing"].tolist() == ["b"]
    sides.files["b"].write_bytes(original)
    assert not opens_old_table()


@pytest.mark.parametrize("spoil", [lambda p: p.unlink(), lambda p: p.write_bytes(b"torn")])
@pytest.mark.parametrize("files", ["server/**/*.rows.*", "parties/**/*.rows.*", "**/*.key.*"])
@pytest.mark.slow
def test_any_file_of_a_table_may_be_lost(sides, files, spoil):
    expected = sides.predictor().predict(ROWS)
    assert [spoil(path) for path in list(sides.out.glob(files))]
    same(sides.predictor().predict(ROWS), expected)
    shutil.rmtree(sides.store / "tables")
    same(sides.predictor().predict(ROWS), expected)


class Negate(PartyHook):
    def on_release(self, embeddings, context):
        return -embeddings if context.phase == "predict" else embeddings


@pytest.mark.slow
def test_a_partys_hooks_limits_and_allow_apply_to_a_table_that_is_already_sealed(sides):
    predictor = sides.predictor()
    before = predictor.predict(ROWS)
    versions = (sides.out / "parties/a/released.safetensors").read_bytes()
    sides.settings["b"] = {"hooks": [Negate]}
    same(negated := predictor.predict(ROWS), sides.expected())
    assert not negated.equals(before)
    assert (sides.out / "parties/a/released.safetensors").read_bytes() == versions
    sides.settings["a"]["noise"] = 0.5
    same(noisier := predictor.predict(ROWS), sides.expected())
    assert not noisier.equals(negated)
    for limit, message in [
        ({"allow": "train"}, "see its 'allow'"),
        ({"max_ids": 100}, "see its 'max_ids'"),
        ({"noise": 0.6, "max_versions": 1}, "see its 'max_versions'"),
    ]:
        sides.settings["a"] = NOISY | limit
        with pytest.raises(VflError, match=f"party 'a' refused.*{message}"):
            predictor.predict(ROWS)


def test_the_daily_cap_spans_runs_and_ways_of_asking_and_starts_anew_each_day(sides):
    sides.settings["b"] = {"max_ids_per_day": 5}
    sides.predictor().predict(IDS[:2])
    sides.predictor(matching="plain").predict(IDS[:2])
    with pytest.raises(VflError, match=r"party 'b' refused.*max_ids_per_day"):
        sides.predictor().predict(IDS[:2])
    assert "6 ids today" in sides.store_of("b").read_log("refusal")[-1]["detail"]
    sides.predictor().predict(IDS[:1])
    with pytest.raises(VflError, match=r"without the party 'b': it refused.*max_ids_per_day"):
        sides.predictor(deadline=60).predict(ROWS[:1])
    assert sides.predictor(optional="b").predict(ROWS[:1])["failed"].tolist() == ["b"]
    fields, _ = storage.load(path := sides.out / "parties/b/asked-today.safetensors", "queries")
    storage.save(path, "queries", fields | {"day": "2000-01-01"})
    assert sides.predictor().predict(ROWS[:5])["missing"].eq("").all()


def test_past_the_size_limit_a_party_refuses_and_learns_no_id(sides):
    sides.settings["b"] = {"max_table_mb": 0.001}
    with pytest.raises(VflError, match=r"party 'b' refused.*max_table_mb"):
        sides.predictor().predict(IDS[:1])
    with pytest.raises(VflError, match=r"party 'b' refused.*max_table_mb"):
        predict_on_grid(sides.grid, store=sides.store, rows=ROWS)
    assert envelope.MATCH not in {m.metadata.message_type for m in sides.sent_to("b")}


@pytest.mark.slow
def test_a_second_batch_blinds_only_new_ids_counts_all_and_follows_the_file(sides, monkeypatch):
    monkeypatch.setattr("flwr_vfl.transport.lookups.BATCH_IDS", 50)
    sides.predictor().predict(ROWS[:90])
    same(sides.predictor().predict(ROWS), sides.expected())
    request = unpack(Lookup, sides.sent_to("b")[-1].content)
    assert (len(request.blinded), request.repeated) == (30, 90)
    KEYS["parties"]["b"].assign(x0=lambda f: -f["x0"]).to_csv(sides.files["b"], index=False)
    offset = sides.store_of("b").log_size
    found = sides.predictor().predict(ROWS)
    assert [entry["ids_asked"] for entry in sides.store_of("b").read_log("match", offset)] == [120]
    same(found, sides.expected())


@pytest.mark.parametrize("field", ["evaluated", "rows", "table"])
def test_a_false_answer_is_refused_or_masked(sides, field):
    honest = sides.handlers

    def lying(message, context):
        reply = honest(message, context)
        if message.metadata.message_type == envelope.LOOKUP and context.node_config["partition-id"]:
            answer = unpack(LookupReply, reply.content)
            answer.rows[:, -1] += field == "rows"
            answer.evaluated[0] += field == "evaluated"
            reply.content = pack(
                answer.model_copy(update={"table": None} if field == "table" else {})
            )
        return reply

    sides.handlers = lying
    if field == "rows":
        assert sides.predictor().predict(ROWS[:1])[["missing", "suspects"]].eq("b").all(axis=None)
    else:
        with pytest.raises(VflError, match="party 'b' sent an invalid answer"):
            sides.predictor().predict(ROWS[:1])


def test_prefetched_ids_need_no_exchange_until_they_expire_and_own_features_stay_fresh(sides):
    fresh = ROWS[95:105].assign(own=5.0)
    expected, predictor = sides.expected(fresh), sides.predictor(cache_seconds=600)
    predictor.prefetch(IDS[95:104])
    sides.requests.clear()
    same(predictor.predict(fresh[:9]), expected[:9])
    assert not sides.requests
    same(predictor.predict(fresh), expected)
    assert [len(unpack(Lookup, m.content).blinded) for m in sides.sent_to("b")] == [1]
    brief = sides.predictor(cache_seconds=0.001)
    brief.prefetch(IDS[:1])
    time.sleep(0.002)
    sides.requests.clear()
    brief.predict(IDS[:1])
    assert sides.sent_to("b")
    with pytest.raises(VflError, match="Set 'cache_seconds'"):
        sides.predictor().prefetch(IDS)


@pytest.mark.parametrize(("deadline", "sizes"), [(None, [1, 5]), (60, [1, 5]), (60, [1, 1, 5])])
def test_calls_that_wait_share_the_next_exchange(threaded, deadline, sizes, monkeypatch):
    monkeypatch.setattr("flwr_vfl.transport.dispatch._SPACING_SECONDS", 0)
    if ahead := len(sizes) - 2:
        threaded.handlers = PollingApp(threaded.handlers)
    expected, predictor = threaded.expected(), threaded.predictor(deadline=deadline)
    predictor.predict(IDS[:1])
    threaded.requests.clear()
    gate, dispatcher = threading.Event(), predictor._predictor.asker._dispatcher
    threaded.before = lambda name, message: gate.wait()
    rows = [0, 1, 2, 2, 110, 3, 1, 4]
    with ThreadPoolExecutor(len(rows)) as threads:
        frames = []
        for number, row in enumerate(rows):
            frames.append(threads.submit(predictor.predict, ROWS.iloc[[row]]))
            while 2 * min(number, ahead) + 2 > len(dispatcher._batches) or (
                len(dispatcher._queued.get("b", ())) < number - ahead
            ):
                time.sleep(0.001)
        # The table that the messages under way name is then no longer the party's.
        (threaded.out / "parties/b/tables").rename(threaded.out / "old tables")
        gate.set()
    same(pd.concat([frame.result() for frame in frames], ignore_index=True), expected.iloc[rows])
    assert [len(unpack(Lookup, m.content).blinded) for m in threaded.sent_to("b")] == sizes


def test_small_calls_that_share_an_exchange_never_show_which_ids_return(sides, monkeypatch):
    monkeypatch.setattr("flwr_vfl.transport.lookups.BATCH_IDS", 50)
    predictor = sides.predictor()
    predictor.predict(ROWS)
    dispatcher = predictor._predictor.asker._dispatcher
    for part in (IDS[:40], IDS[40:80]):
        dispatcher._queue({"b": _Question(np.array(part, dtype=object))}, in_background=False)
    sides.requests.clear()
    predictor.predict(ROWS[80:])
    (request,) = (unpack(Lookup, message.content) for message in sides.sent_to("b"))
    assert (len(request.blinded), request.repeated) == (120, 0)


def test_a_party_answers_lookups_while_it_is_at_work_on_a_training_request(threaded):
    predictor, gate, app = threaded.predictor(deadline=60), threading.Event(), threaded.handlers
    expected = predictor.predict(ROWS[:2])

    def slow(message, context):
        if message.metadata.message_type != envelope.STEP:
            return app(message, context)
        with storage.locked(threaded.store_of("b").files.models_lock):
            return gate.wait()

    threaded.handlers = PollingApp(slow, seconds=0.05)
    try:
        pending = threaded.handlers(address(pack(Hello()), envelope.STEP, 101), None)
        assert pending.error.code == Refusal.PENDING
        same(predictor.predict(ROWS[:2]), expected)
    finally:
        gate.set()


@pytest.mark.parametrize("kind", [envelope.HELLO, envelope.LOOKUP])
def test_at_the_deadline_a_slow_party_is_named_and_later_taken_back(threaded, kind, monkeypatch):
    monkeypatch.setattr("flwr_vfl.transport.federation._GRACE_SECONDS", 0.01)
    predictor, gate = threaded.predictor(deadline=0.3, optional="a,b"), threading.Event()

    def before(name, message):
        if (name, message.metadata.message_type) == ("b", kind):
            gate.wait()

    threaded.before = before
    answers = (predictor.predict(ROWS[:2]) for _ in itertools.count())
    found = next(frame for frame in answers if frame["missing"][0] == "b")
    # If it waited for a party that is known to be down, it would hold this thread and the gate.
    predictor._predictor.asker._dispatcher.liveness["b"].waiting_since -= 1e6
    same(predictor.predict(ROWS[:2], deadline=1e6), found)
    gate.set()
    same(found, threaded.expected(ROWS[:2], without=["b"]).assign(failed="b"))
    while predictor._predictor.asker.failing():
        time.sleep(0.01)
    same(predictor.predict(ROWS[:2], deadline=60), threaded.expected(ROWS[:2]))


@pytest.mark.parametrize(
    ("rows", "choices", "message"),
    [
        (None, {}, "no rows"),
        (["1", ("1", "2")], {}, "An id has 1 part"),
        (["1", "1"], {}, "'1'"),
        ([{"id": "1", "other": 2}], {}, "column 'own', missing here"),
        (IDS, {"threshold": 0.2}, "Give it to the Predictor"),
        (IDS, {"deadline": -1}, "'deadline' cannot be -1"),
    ],
)
def test_a_mistake_is_named_before_any_party_is_asked(sides, rows, choices, message):
    with pytest.raises(VflError, match=message):
        sides.predictor().predict(rows, **choices)
    assert not sides.requests
