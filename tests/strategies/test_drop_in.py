"""`VerticalStrategy` under loops other than its own, and hooks and heads composed by hand."""

import json

import pytest
import torch
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp.strategy import Strategy
from torch import nn

import flwr_vfl
from flwr_vfl import Head, Hook, VerticalStrategy, VflError, predict, predict_on_grid, train
from flwr_vfl.defenses import AutoencoderRecovery, Consensus, Purification, Quarantine
from flwr_vfl.simulation.job import strategy_of
from tests.federations import grid_of, make_job, tables

pytestmark = pytest.mark.usefixtures("quick")


class Wrapper(Strategy):
    """Delegates as Flower's own wrappers do, and loses the first reply of a round."""

    def __init__(self, inner, lossy):
        self.inner, self.lossy = inner, lossy

    def configure_train(self, *arguments):
        return self.inner.configure_train(*arguments)

    def aggregate_train(self, server_round, replies):
        return self.inner.aggregate_train(server_round, list(replies)[server_round == self.lossy :])

    def configure_evaluate(self, *arguments):
        return self.inner.configure_evaluate(*arguments)

    def aggregate_evaluate(self, *arguments):
        return self.inner.aggregate_evaluate(*arguments)

    def summary(self):
        self.inner.summary()


@pytest.mark.slow
@pytest.mark.parametrize(("schedule", "last"), [("one-shot", 1), ("epoch", 3), ("batch", 3)])
def test_flowers_loop_and_a_wrapper_train_the_same_model_as_the_strategys_own(
    tmp_path, schedule, last
):
    keys, results = tables(), []
    keys["labels"]["own"] = keys["parties"]["a"]["x0"] ** 2
    loops = (
        lambda strategy, grid: strategy.start(grid),
        lambda strategy, grid: Strategy.start(strategy, grid, ArrayRecord(), last),
        lambda strategy, grid: Wrapper(strategy, min(last, 2)).start(grid, ArrayRecord(), 5),
    )
    for number, loop in enumerate(loops):
        job = make_job(keys, tmp_path / str(number), defense="none", schedule=schedule)
        strategy, grid = strategy_of(job), grid_of(job)
        strategy.settings = strategy.settings.simulated(encrypts=False)
        strategy.rounds = None if schedule == "one-shot" else 3
        result = loop(strategy, grid)
        assert dict(result.evaluate_metrics_clientapp[last]) == strategy.metrics["test"]
        scored = predict_on_grid(grid, store=job.out / "server", rows=keys["labels"])
        results.append((scored["probability"].tolist(), strategy.metrics["exchanges"]))
    assert results[0] == results[1] == (results[2][0], results[2][1] - 1)


def test_flowers_loop_needs_to_be_told_the_last_epoch(tmp_path):
    job = make_job(keys := tables(), tmp_path)
    given = {"labels": keys["labels"], "target": "y", "parties": job.names, "store": tmp_path}
    with pytest.raises(VflError, match="rounds=N"):
        Strategy.start(VerticalStrategy(**given, schedule="epoch"), grid_of(job), ArrayRecord(), 2)


def test_train_calls_evaluate_fn_and_keeps_each_round(tmp_path):
    def evaluate(server_round, arrays):
        return MetricRecord({"tensors": len(arrays)})

    keys = tables() | {"schedule": "epoch", "rounds": 2}
    metrics = train(**keys, out=tmp_path, defense="none", evaluate_fn=evaluate)
    assert metrics["evaluations"] == [{"round": r, "tensors": 4} for r in range(3)]
    assert [entry["round"] for entry in metrics["history"]] == [1, 2]
    assert json.loads((tmp_path / "metrics.json").read_text()).items() >= metrics.items()


class First(Hook):
    pass


class Second(Hook):
    pass


@pytest.mark.slow
def test_the_librarys_hooks_are_rebuilt_and_other_hooks_are_refused(tmp_path):
    keys, stages = tables(), [Quarantine(), AutoencoderRecovery(), Purification(), Consensus]
    train(**keys, out=tmp_path, rounds=1, defense="none", hooks=[First(), *stages])
    whole = predict(tmp_path, keys["parties"], hooks=[First(), *stages], certify=True)
    assert predict(tmp_path, keys["parties"], hooks=[First], certify=True).equals(whole)
    with pytest.raises(VflError, match="was a First, and is now a Second"):
        predict(tmp_path, keys["parties"], hooks=[Second()])
    with pytest.raises(VflError, match="Purification was trained with"):
        predict(tmp_path, keys["parties"], hooks=[First, *stages[:2], Purification(2), Consensus])


def test_a_stage_beside_the_defence_that_has_it_is_refused(tmp_path):
    with pytest.raises(VflError, match="defense='none'"):
        train(**tables(), out=tmp_path, hooks=[AutoencoderRecovery()])


def test_settings_without_effect_are_warned_of(tmp_path, caplog):
    hooks = [{"use": First(), "settings": {"factor": 2}}]
    metrics = train(**tables(), out=tmp_path, rounds=1, defense="none", liars=2, hooks=hooks)
    assert any("'liars' has no effect" in note for note in metrics["notes"])
    assert "{'factor': 2} are ignored" in caplog.text


class MeanOfPresent(Head):
    def __init__(self, widths, outputs):
        super().__init__(widths, outputs)
        self.layers = nn.ModuleList(nn.Linear(width, outputs) for width in widths.values())

    def forward(self, features, mask):
        blocks = features.split(list(self.widths.values()), 1)
        scores = torch.stack([f(block) for f, block in zip(self.layers, blocks, strict=True)], 1)
        return (scores * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)


@pytest.mark.parametrize(
    "settings", [{}, {"defense": "none"}, {"defense": "none", "schedule": "batch"}]
)
@pytest.mark.slow
def test_a_head_is_told_the_widths_and_the_mask(tmp_path, settings, monkeypatch):
    monkeypatch.setattr("flwr_vfl.heads.head._STEPS_BETWEEN_CHECKS", 15)
    keys = tables()
    keys["parties"]["b"] = {"data": keys["parties"]["b"][:200], "width": 3}
    metrics = train(**keys, out=tmp_path, rounds=4, seed=0, head=MeanOfPresent, **settings)
    assert metrics["test"]["auc"] > 0.9
    assert len(predict(tmp_path, {"a": keys["parties"]["a"]}, head=MeanOfPresent)) == 300


def test_dir_lists_the_api():
    assert {"train", "VerticalStrategy", "Head"} <= set(dir(flwr_vfl))
