import copy
import math

import pytest
import torch
from torch import nn

from flwr_vfl import PartyHook
from flwr_vfl.randomness import derive_key, derive_seed, seeded
from flwr_vfl.simulation.job import secret_of, strategy_of
from tests.federations import grid_of, make_job, party_weights, tables


def network(inputs, outputs):
    layers = nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.Linear(8, outputs)).double()


def batch_recorder(batches):
    class Recorder(PartyHook):
        def on_gradients(self, gradients, context):
            batches.setdefault(context.party, []).append((list(context.ids), context.inputs))
            return gradients

    return Recorder


def pooled_training(job, bottoms, head, batches, labels):
    """Train one network in plain torch, on the same batches and with the same dropout draws."""
    whole = nn.ModuleList([*bottoms.values(), head])
    kind = torch.optim.SGD if job.optimizer == "sgd" else torch.optim.Adam
    optimizer = kind(whole.parameters(), job.learning_rate)
    team = derive_key(secret_of(job, "server"), "team", *bottoms)
    for step, (ids, _) in enumerate(batches["a"]):
        for layer in whole.modules():
            layer.train(len(ids) > 1 or not isinstance(layer, nn.BatchNorm1d))
        embeddings = []
        for name, bottom in bottoms.items():
            key = derive_key(secret_of(job, "party", name), "learner")
            with seeded(derive_seed(key, "dropout", step)):
                embeddings.append(bottom(batches[name][step][1]))
        with seeded(derive_seed(team, "head", step)):
            scores = head(torch.cat(embeddings, dim=1))
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores, torch.tensor(labels[ids].to_numpy())).backward()
        optimizer.step()


@pytest.mark.parametrize("resident", [True, False], ids=["resident", "restarted"])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_the_batch_schedule_equals_pooled_training(tmp_path, optimizer, resident, quick):
    keys, batches = tables(85, "ab", classes=3), {}
    keys["labels"]["split"] = ["train"] * 65 + ["validation"] * 10 + ["test"] * 10
    with seeded(0):
        bottoms, head = {"a": network(4, 3), "b": network(4, 5)}, network(8, 3)
    untrained = copy.deepcopy(bottoms["a"])
    keys["parties"] = {n: {"data": keys["parties"][n], "bottom": bottoms[n]} for n in bottoms}
    step = {"optimizer": optimizer, "learning_rate": 0.05}
    job = make_job(
        keys | step,
        tmp_path,
        party=step | {"hooks": [batch_recorder(batches)]},
        head=head,
        schedule="batch",
        batch_size=64,
        defense="none",
        precision="float64",
        split_column="split",
        early_stopping=0,
    )

    result = strategy_of(job).start(grid_of(job, resident), num_rounds=3)

    ids = [ids for ids, _ in batches["a"]]
    assert [len(batch) for batch in ids] == [64, 1] * 3
    assert sorted(ids[0] + ids[1]) == keys["labels"]["id"][:65].tolist()
    assert ids[0] != ids[2]
    pooled_training(job, bottoms, head, batches, keys["labels"].set_index("id")["y"])
    federated = {name: party_weights(tmp_path, name) for name in bottoms}
    federated["head"] = result.arrays.to_torch_state_dict()
    pooled = {name: dict(part.state_dict()) for name, part in (bottoms | {"head": head}).items()}
    torch.testing.assert_close(federated, pooled, rtol=0, atol=1e-10)
    assert federated["a"]["1.num_batches_tracked"] == 3
    assert (federated["a"]["0.weight"] - untrained[0].weight).abs().max() > 1e-3


@pytest.mark.slow
def test_the_batch_schedule_learns_from_partly_shared_rows_and_own_features(tmp_path, quick):
    keys = tables(200)
    keys["labels"] = keys["labels"].merge(keys["parties"].pop("c"))
    keys["parties"] = {"a": keys["parties"]["a"][:120], "b": keys["parties"]["b"][170:]}
    job = make_job(keys, tmp_path, schedule="batch", batch_size=8, defense="none")
    strategy = strategy_of(job)
    strategy.start(grid_of(job), num_rounds=2)
    assert strategy.metrics["test"]["auc"] > 0.9
    assert strategy.metrics["exchanges"] == 2 * math.ceil(140 / 8) + 4


@pytest.mark.slow
def test_the_epoch_schedule_takes_one_exchange_a_round_and_survives_restarts(tmp_path, quick):
    weights = []
    for resident in (True, False):
        out = tmp_path / str(resident)
        bottom = {"use": "mlp", "settings": {"dropout": 0.2}}
        job = make_job(
            tables(),
            out,
            defense="none",
            early_stopping=0,
            party={"bottom": bottom},
            schedule="epoch",
        )
        strategy = strategy_of(job)
        strategy.start(grid_of(job, resident), num_rounds=3)
        assert strategy.metrics["exchanges"] == 3 + 4
        weights.append(party_weights(out, "a"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("schedule", ["epoch", "batch"])
@pytest.mark.slow
def test_early_stopping_restores_the_best_state_on_every_side(tmp_path, schedule, quick):
    from sklearn.metrics import log_loss

    from flwr_vfl import predict

    keys = tables(120)
    labels = keys["labels"] = keys["labels"].merge(keys["parties"].pop("c"))
    labels["split"] = ["train"] * 40 + ["validation"] * 80
    # So many wrong labels are soon memorised, and the validation loss turns up.
    labels.loc[::4, "y"] = 1 - labels["y"][::4]
    settings = {"schedule": schedule, "batch_size": 20, "wire": "lossless", "early_stopping": 2}
    job = make_job(keys, tmp_path, defense="none", split_column="split", **settings)

    result = strategy_of(job).start(grid_of(job), num_rounds=40)

    losses = [metrics["validation-loss"] for metrics in result.train_metrics_clientapp.values()]
    assert 2 < len(losses) < 40
    assert losses[-3] == min(losses) < losses[-1] - 1e-3
    held_out = labels[40:]
    scored = predict(tmp_path, keys["parties"], rows=held_out)
    assert log_loss(held_out["y"], scored["probability"]) == pytest.approx(losses[-3], abs=1e-5)
