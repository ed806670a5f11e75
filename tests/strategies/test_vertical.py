import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import Result, Strategy

from flwr_vfl import PartyHook, VerticalStrategy, VflError, party_app, predict_on_grid
from flwr_vfl.heads.head import mlp_head
from flwr_vfl.protocol.wire import address
from flwr_vfl.simulation.job import secret_of, strategy_of
from flwr_vfl.simulation.parties import local_grid, party_node
from flwr_vfl.simulation.runtimes.local import LocalGrid
from flwr_vfl.simulation.training import run_job
from flwr_vfl.store import storage
from tests.federations import grid_of, make_job, party_weights, record, tables, write

pytestmark = pytest.mark.usefixtures("quick")


def simulated(job):
    strategy = strategy_of(job)
    strategy.settings = strategy.settings.simulated(encrypts=False)
    return strategy


def trained_state(job):
    """Train, and return every tensor and statistic that a prediction depends on."""
    run_job(job)
    folder = job.out / "server/models/default"
    tensors = {name: party_weights(job.out, name) for name in job.names}
    tensors["server"] = storage.load(folder / "model.safetensors", "model")[1]
    records = [storage.load(p, "party model")[0] for p in job.out.glob("parties/a/models/*/model*")]
    records.append(storage.load_json(folder / "manifest.json", "manifest"))
    return tensors, [record["preprocessing"] for record in records]


@pytest.mark.parametrize("defense", ["rvfr", "none"])
def test_start_returns_flowers_result_and_calls_evaluate_fn(tmp_path, defense):
    job = make_job(tables(100), tmp_path, defense=defense, early_stopping=0, schedule="epoch")
    initial, seen = mlp_head(48, 2).state_dict(), {}

    def evaluate(number, arrays):
        seen[number] = arrays.to_torch_state_dict()
        return MetricRecord({"round": number})

    strategy = strategy_of(job)
    result = strategy.start(grid_of(job), ArrayRecord(initial), 3, evaluate_fn=evaluate)

    assert isinstance(strategy, Strategy)
    assert isinstance(result, Result)
    assert list(seen) == list(result.evaluate_metrics_serverapp) == [0, 1, 2, 3]
    assert list(result.train_metrics_clientapp) == [1, 2, 3]
    assert dict(result.evaluate_metrics_clientapp[3]) == strategy.metrics["test"]
    torch.testing.assert_close(seen[0], initial, rtol=0, atol=0)
    saved = storage.load(tmp_path / "server/models/default/model.safetensors", "model")[1]
    for final in (seen[3], result.arrays.to_torch_state_dict()):
        torch.testing.assert_close(dict(final), storage.unnest("head", saved), rtol=0, atol=0)
    assert not torch.equal(seen[3]["0.weight"], initial["0.weight"])


def test_initial_arrays_of_another_head_are_refused(tmp_path):
    job = make_job(tables(60), tmp_path)
    with pytest.raises(VflError, match="initial_arrays are not this head's"):
        strategy_of(job).start(grid_of(job), ArrayRecord(mlp_head(5, 2).state_dict()))


def test_parties_are_known_by_name_whatever_their_nodes(tmp_path):
    heads = []
    for order in ("abc", "cab"):
        job = make_job(tables(100), tmp_path / order, defense="none")
        grid = local_grid([party_node(job, name) for name in order])
        heads.append(simulated(job).start(grid).arrays.to_torch_state_dict())
    torch.testing.assert_close(*heads, rtol=0, atol=0)


@pytest.mark.parametrize("task", ["binary", "regression"])
@pytest.mark.slow
def test_test_rows_never_influence_training(tmp_path, task):
    def state(name, spoiled):
        keys = tables(120, "abcd")
        labels = keys["labels"] = keys["labels"].merge(keys["parties"].pop("d"))
        labels["split"] = ["train"] * 70 + ["validation"] * 20 + ["test"] * 30
        labels.loc[spoiled, "y"] = 1 - labels["y"][spoiled]
        for frame in (labels, *keys["parties"].values()):
            frame["word"] = np.where(frame["x3"] > frame["x3"].median(), "high", "low")
            frame.loc[spoiled, ["x0", "x1", "word"]] = [1e4, np.nan, "unheard of"]
        return trained_state(make_job(keys, tmp_path / name, split_column="split", task=task))

    (tensors, statistics), (after, after_statistics) = state("a", []), state("b", range(90, 120))
    torch.testing.assert_close(after, tensors, rtol=0, atol=0)
    assert after_statistics == statistics
    assert state("c", [0])[1] != statistics


class Leak(PartyHook):
    def on_release(self, embeddings, context):
        weights = torch.cat([weight.flatten() for weight in context.bottom.parameters()]).detach()
        leaked = embeddings.clone()
        leaked[:, :2], leaked[:, 2] = context.inputs[:, :2], weights[: len(leaked)]
        return leaked


@pytest.mark.parametrize(
    ("schedule", "hooks", "expected"),
    [("one-shot", [], set()), ("epoch", [], set()), ("epoch", [Leak], {"inputs", "weights"})],
)
def test_no_message_carries_a_raw_value_or_a_weight(tmp_path, schedule, hooks, expected):
    keys, inputs = tables(40, "a"), []
    frame = keys["parties"]["a"]
    raw = frame.iloc[:, 1:].to_numpy()
    frame["diagnosis"] = ["influenza", "measles"] * 20
    keys["labels"]["y"] = keys["labels"]["y"].map({0: "repaid", 1: "defaulted"})

    class Watch(PartyHook):
        def on_inputs(self, rows, context):
            inputs.append(rows[:, :4].flatten())
            return rows

    # In float64 and unrounded, a value would travel as the same eight bytes, and none by chance.
    exact = {"precision": "float64", "wire": "lossless", "schedule": schedule}
    job = make_job(keys, tmp_path, party={"hooks": [Watch, *hooks]}, **exact)
    crossed = record(grid := grid_of(job))
    head = simulated(job).start(grid, num_rounds=2).arrays.to_torch_state_dict()
    predict_on_grid(grid, store=tmp_path / "server", rows=keys["labels"], matching="plain")

    arrays = (a for m in crossed for r in m.content.array_records.values() for a in r.values())
    sent = np.concatenate([np.frombuffer(a.data) for a in arrays if a.dtype == "float64"])
    secrets = {
        "raw": raw,
        "inputs": torch.cat(inputs),
        "weights": torch.cat(
            [
                w.flatten().double()
                for name, w in party_weights(tmp_path, "a").items()
                if name != "0/base"
            ]
        ),
        "head": torch.cat([w.flatten() for w in head.values()]),
    }
    assert {name for name, v in secrets.items() if np.isin(sent[sent != 0], v).any()} == expected
    text = "".join(wire_text(message) for message in crossed)
    words = ["diagnosis", "influenza", "defaulted", secret_of(job, "party", "a").hex()]
    assert [word for word in [*words, *(f"{v:.12f}"[:9] for v in raw.flat)] if word in text] == []
    assert "00039" in text


def wire_text(message):
    if message.has_error():
        return message.error.reason
    records = message.content.array_records.values()
    data = b"".join(array.data for arrays in records for array in arrays.values())
    return data.decode("latin-1") + str([dict(r) for r in message.content.config_records.values()])


def test_a_refusal_quotes_nothing_from_the_file(tmp_path):
    keys = tables(40, "a")
    keys["parties"]["a"].loc[:1, "id"] = "Ada Lovelace"
    job = make_job(keys, tmp_path)
    crossed = record(grid := grid_of(job))
    with pytest.raises(VflError, match="Its own log has the detail"):
        strategy_of(job).start(grid)
    assert "Lovelace" not in "".join(map(wire_text, crossed))
    assert "Lovelace" in (tmp_path / "parties/a/party.log").read_text()


def test_the_handlers_join_an_existing_app_beside_its_own_and_under_its_mods(tmp_path):
    keys, wrapped = write(tables(60, "ab"), tmp_path), set()

    def mod(message, context, call_next):
        wrapped.add(message.metadata.message_type)
        return call_next(message, context)

    app = ClientApp(mods=[mod])

    @app.train()
    def own(message, context):
        return Message(RecordDict({"own": MetricRecord({"answer": 42})}), reply_to=message)

    assert party_app(app) is app
    grid = LocalGrid(app, 2)
    for name, node in zip("ab", grid.get_node_ids(), strict=True):
        config = tmp_path / f"{name}.toml"
        config.write_text(f'name = "{name}"\nstore = "{name}"\ndata = "{name}.csv"')
        grid._contexts[node] = Context(0, node, {"vfl-party": str(config)}, RecordDict(), {})
    store = tmp_path / "server"
    strategy = VerticalStrategy(**keys | {"parties": ["a", "b"]}, store=store, defense="none")
    strategy.start(grid, ArrayRecord(), num_rounds=2)

    assert predict_on_grid(grid, store=store, rows=keys["labels"])["missing"].eq("").all()
    (reply,) = grid.send_and_receive([address(RecordDict(), "train", node)])
    assert reply.content["own"]["answer"] == 42
    assert {"train", "train.vfl_step", "evaluate.vfl_lookup"} <= wrapped
