import itertools

import numpy as np
import pandas as pd
import pytest
import torch

from flwr_vfl import Party, predict, train
from flwr_vfl.attacks import Noise, Scale, SignFlip, Withhold
from flwr_vfl.audit.trials import ATTACKS, Trial, held_out
from flwr_vfl.defenses.level_tables import LevelTables
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.enumeration import count_tries
from flwr_vfl.prediction.model import ServerModel
from tests.scorecards.conftest import job
from tests.scorecards.test_intervals import answer

ALL = torch.ones(1000, 1, dtype=torch.bool)


def test_a_liar_in_training_gets_no_more_levels_than_it_declared():
    rows = (torch.arange(1000.0) % 4)[:, None] - 1.3
    rows[:50] = torch.linspace(5, 500, 50)[:, None]
    tables = LevelTables().fit({"a": rows}, ALL, {"a": 4})
    assert torch.equal(tables.values["a"].sort(0).values, rows[52:56])
    assert torch.equal(tables.hold({"a": rows}, ALL, ())[1][:, 0], torch.arange(1000) >= 50)
    assert tables.hold({"a": rows}, ALL, ["a"])[1].all()
    assert "in 50 training" in tables.notes()[0]
    assert len(tables.of("a").fit({"a": 0 * rows}, ALL, {"a": 4}).values["a"]) == 4


def test_a_party_whose_hook_blurs_every_row_is_rounded_and_kept():
    rows = torch.randn(1000, 1, generator=torch.Generator().manual_seed(0))
    tables = LevelTables.from_state(LevelTables().fit({"a": rows}, ALL, {"a": 8}).state_dict())
    blocks, mask = tables.hold({"a": rows}, ALL, ())
    assert len(blocks["a"][mask[:, 0]].unique()) == 8
    assert mask.double().mean() > 0.99
    assert not tables.hold({"a": rows + 100}, ALL, ())[1].any()


def test_tries_are_counted_over_all_sets_of_liars():
    counts = {"a": 2, "b": 3, "c": 4}
    assert [count_tries(counts, liars) for liars in range(5)] == [1, 12, 47, 60, 60]


@pytest.fixture(scope="module", params=["binary", "multiclass", "regression"])
def levelled(request, tmp_path_factory):
    """The folder and keys of a model with a neural head, RVFR, own features and five levels."""
    folder, keys = tmp_path_factory.mktemp("levels"), job(request.param, 400)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("flwr_vfl.heads.head._STEPS_BETWEEN_CHECKS", 3)
        patch.setattr("flwr_vfl.defenses.numerical.subspace._FEWEST_STEPS", 10)
        settings = {"schedule": "one-shot", "learner": "trees", "overrule": "always", "seed": 0}
        train(**keys, out=folder, party={"levels": 5}, **settings)
    return folder, keys


def load(folder, **overrides):
    own = folder / "server/models/default"
    return ServerModel.load(own, overrides), Embedded.load_sample(own, "cpu")


@pytest.mark.parametrize("liars", [0, 1, 2])
def test_the_interval_is_the_range_over_all_messages(levelled, liars, monkeypatch):
    model, data = load(levelled[0])
    monkeypatch.setattr(ServerModel, "_liars", liars)
    rows, seen, classes = held_out(data, 40), [], []
    honest = model.predict(rows.blocks, rows.mask, certify=True)
    assert torch.equal(honest.scores, model.predict(rows.blocks, rows.mask).scores)
    for members in itertools.combinations("abc", liars):
        # Each party's own values, and a zero, which is none of them.
        messages = [torch.cat([data.blocks[p], 0 * data.blocks[p]]).unique(dim=0) for p in members]
        for sent in itertools.product(*messages):
            blocks, mask = dict(rows.blocks), rows.mask.clone()
            for party, message in zip(members, sent, strict=True):
                blocks[party], mask[:, "abc".index(party)] = message.expand(len(mask), -1), True
            scores = model.predict(blocks, mask).scores
            seen.append(answer(model, scores, honest.scores))
            classes.append(model.task.decide(scores))
    assert torch.allclose(torch.stack(seen).amin(0), honest.interval.low, atol=1e-5)
    assert torch.allclose(torch.stack(seen).amax(0), honest.interval.high, atol=1e-5)
    if not model.task.is_regression:
        unchanged = (torch.stack(classes) == model.task.decide(honest.scores)).all(0)
        assert torch.equal(unchanged, honest.certified)


def test_no_attack_leaves_the_interval_and_the_adaptive_one_is_the_worst(levelled):
    model, data = load(levelled[0])
    trial = Trial(model, data, held_out(data))
    results = {attack: trial.run(attack, ["a"]) for attack in ATTACKS}
    assert [result["outside_interval"] for result in results.values()] == [0] * len(ATTACKS)
    assert min(map(trial.score, results.values())) == trial.score(results["adaptive"])
    if model.task.kind != "multiclass":
        assert results["adaptive"]["at_an_end"] == 1


@pytest.mark.parametrize("lie", [Scale(), Scale(factor=1.01), SignFlip(), Noise()], ids=repr)
def test_a_lie_off_the_levels_is_named_and_counts_as_absence(levelled, lie):
    folder, keys = levelled

    def scored(hook):
        parties = keys["parties"] | {"a": Party(data=keys["parties"]["a"], hooks=[hook])}
        return predict(folder, parties, rows=keys["labels"][:50], certify=True, explain=True)

    told, absent = scored(lie), scored(Withhold())
    assert told["suspects"].str.contains("a").all()
    pd.testing.assert_frame_equal(told.drop(columns="missing"), absent.drop(columns="missing"))
    value = told["prediction" if told["probability"].isna().all() else "probability"]
    assert np.all((told["low"] <= value + 1e-4) & (value <= told["high"] + 1e-4))


def test_beyond_the_limit_on_work_there_is_no_interval(levelled, monkeypatch):
    model, data = load(levelled[0])
    assert model.bits_per_row == dict.fromkeys("abc", pytest.approx(np.log2(5)))
    monkeypatch.setattr("flwr_vfl.prediction.model.MOST_TRIES", model.tries() - 1)
    outcome = model.predict(data.blocks, data.mask, certify=True)
    assert outcome.interval is None
    assert (outcome.certified is None) == model.task.is_regression
