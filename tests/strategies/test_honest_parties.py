"""With every party honest, the default keeps the rare rows, and says what it did."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score, roc_auc_score

from flwr_vfl import Hook, Party, PartyHook, VflError, predict, train
from flwr_vfl.attacks import Noise, Scale, Swap
from tests.federations import tables

pytestmark = pytest.mark.slow

ROWS, NEW = 4000, 6000


def federation(kind):
    """Three parties see the same two traits. Only 'payments' knows the amount."""
    rng = np.random.default_rng(3)
    count = ROWS + NEW
    traits = rng.normal(size=(count, 2))
    parties = {
        name: traits @ rng.normal(size=(2, 4)) + 0.4 * rng.normal(size=(count, 4))
        for name in ("app", "payments", "web")
    }
    rare = rng.random(count) < 0.025
    amount = rng.lognormal(0, 0.5, count) * np.where(rare, 5 + rng.pareto(1.5, count) * 10, 1)
    if kind == "regression":
        amount = rng.lognormal(0, 1, count)
    parties["payments"] = np.column_stack([parties["payments"], amount])
    targets = {
        "binary": rare.astype(int),
        "multiclass": np.where(rare, 2, traits[:, 0] > 0),
        "regression": amount * (1 + 0.1 * traits[:, 0]),
    }
    return targets[kind], parties


class Model:
    def __init__(self, kind, out, names=("app", "payments", "web"), **settings):
        targets, parties = federation(kind)
        self.truth, self.out = targets[ROWS:], out
        self.new = {name: parties[name][ROWS:] for name in names}
        known = {name: parties[name][:ROWS] for name in names}
        self.metrics = train(
            labels=targets[:ROWS], target="y", parties=known, out=out, seed=0, rounds=6, **settings
        )

    def predict(self, **hooks):
        liars = {name: Party(data=self.new[name], hooks=[hook]) for name, hook in hooks.items()}
        return predict(self.out, self.new | liars)


@pytest.fixture(scope="module")
def fraud(tmp_path_factory):
    return Model("binary", tmp_path_factory.mktemp("fraud"))


def test_the_largest_amounts_of_a_rare_class_are_caught(fraud):
    money, scored = fraud.new["payments"][:, -1] * fraud.truth, fraud.predict()
    assert money[scored["prediction"] == "1"].sum() > 0.95 * money.sum()
    assert not scored["suspects"].str.contains("payments").any()


def test_the_metrics_say_who_can_be_checked_and_what_the_corrections_cost(tmp_path):
    metrics = Model("binary", tmp_path, schedule="epoch").metrics
    assert {name: party["checkable"] for name, party in metrics["parties"].items()} == {
        "app": True,
        "payments": False,
        "web": True,
    }
    assert "cannot check it" in metrics["parties"]["payments"]["check"]
    assert metrics["test"]["auc"] == pytest.approx(metrics["test_uncorrected"]["auc"], abs=0.003)
    assert not [note for note in metrics["notes"] if note.startswith("Warning")]


@pytest.mark.parametrize("lie", [Scale(factor=100), Scale(factor=-100), Noise(factor=30)], ids=repr)
def test_a_crude_lie_from_a_party_that_nobody_can_check_is_still_named(fraud, lie):
    assert (fraud.predict(payments=lie)["suspects"] == "payments").mean() > 0.95


def test_mild_drift_is_not_taken_for_a_lie(fraud):
    drifted = fraud.new["payments"] * [1, 1, 1, 1, 1.5]
    scored = predict(fraud.out, fraud.new | {"payments": drifted})
    assert not scored["suspects"].str.contains("payments").any()


class Shuffle(PartyHook):
    def on_release(self, embeddings, context):
        return embeddings.roll(1, 0)


@pytest.mark.parametrize("liar", ["app", "payments"])
@pytest.mark.parametrize("lie", [Shuffle(), Swap(known=["0"], factor=2)], ids=["shuffle", "swap"])
def test_a_liar_gets_no_honest_party_dropped(fraud, liar, lie):
    suspects = fraud.predict(**{liar: lie})["suspects"]
    assert (~suspects.isin(["", liar])).mean() < 0.03


def test_a_single_party_keeps_its_tail_and_is_held_to_its_range(tmp_path):
    model = Model("binary", tmp_path, names=["payments"])
    scored = model.predict()
    assert scored["suspects"].eq("").all()
    assert (scored["prediction"][model.truth == 1] == "1").mean() > 0.85
    assert model.predict(payments=Scale(factor=100))["suspects"].eq("payments").all()


def test_a_rare_class_among_several_is_not_overruled(tmp_path):
    model = Model("multiclass", tmp_path)
    found, amount = model.predict()["prediction"] == "2", model.new["payments"][:, -1]
    # The rare class's smallest amounts also occur in the others, so rounding can move those rows.
    assert found[amount > amount[model.truth != 2].max()].mean() > 0.97
    assert found[model.truth == 2].mean() > 0.85
    assert "payments" in model.metrics["findings"]["not_overruled"]


@pytest.mark.parametrize(("share", "knows_nothing_else"), [(0.004, False), (0.008, True)])
def test_a_small_group_within_a_common_class_is_kept(tmp_path, share, knows_nothing_else):
    rng = np.random.default_rng(1)
    traits = rng.normal(size=(24_000, 2))
    x = {p: traits @ rng.normal(size=(2, 4)) + 0.3 * rng.normal(size=(24_000, 4)) for p in "abc"}
    marked = rng.random(24_000) < share
    if knows_nothing_else:
        x["a"] = rng.normal(size=(24_000, 4))
    x["a"] = np.c_[x["a"], marked * rng.uniform(4, 8, 24_000) + 0.3 * rng.normal(size=24_000)]
    y = (marked | (traits[:, 0] + 0.3 * rng.normal(size=24_000) > 0.8)).astype(int)
    known = {party: rows[:ROWS] for party, rows in x.items()}
    metrics = train(labels=y[:ROWS], target="y", parties=known, out=tmp_path, seed=0, rounds=6)
    scored = predict(tmp_path, {p: x[p][ROWS:][marked[ROWS:]] for p in x})
    assert "a" in metrics["findings"]["not_overruled"]
    assert not scored["suspects"].str.contains("a").any()
    assert scored["probability"].mean() > 0.8


def test_training_rows_that_hide_a_crude_lie_are_warned_of(tmp_path, quick):
    keys = tables(1000, parties="a")
    wild = Scale(factor=100, share=0.02, phases=["train"])
    keys["parties"]["a"] = Party(data=keys["parties"]["a"], hooks=[wild])
    notes = train(**keys, out=tmp_path, seed=0, rounds=2, schedule="epoch")["notes"]
    assert any("100 times the usual size would pass" in note for note in notes)


def test_a_regression_keeps_its_heavy_tail(tmp_path):
    model = Model("regression", tmp_path, schedule="epoch")
    values, top = model.predict()["prediction"], model.truth > np.quantile(model.truth, 0.99)
    assert r2_score(model.truth, values) > 0.9
    assert values[top].mean() > 0.85 * model.truth[top].mean()


def test_with_too_few_rows_to_tell_every_party_is_left_alone(tmp_path, quick):
    metrics = train(**tables(200), out=tmp_path, seed=0, rounds=2)
    assert all("too few" in party["check"] for party in metrics["parties"].values())
    assert metrics["findings"]["not_overruled"] == ["a", "b", "c"]
    assert metrics["test"] == metrics["test_uncorrected"]


@pytest.mark.parametrize("defense", ["none", "rvfr"])
def test_a_weak_signal_among_many_columns_is_learnt(tmp_path, defense):
    rng = np.random.default_rng(5)
    x = rng.normal(size=(6000, 100))
    y = (x[:, :4].sum(1) / 2 + rng.logistic(size=len(x)) > 2).astype(int)
    old, new = ({"a": rows[:, :50], "b": rows[:, 50:]} for rows in (x[:1500], x[1500:]))
    train(labels=y[:1500], target="y", parties=old, out=tmp_path, defense=defense, seed=0, rounds=4)
    pooled = LogisticRegression().fit(x[:1050], y[:1050]).decision_function(x[1500:])
    ours = predict(tmp_path, new)["probability"]
    assert roc_auc_score(y[1500:], ours) > roc_auc_score(y[1500:], pooled) - 0.02


class Ruin(Hook):
    """Stands for a defence that takes the positive rows for lies."""

    def after_head(self, scores, context):
        positive = scores.argmax(1, keepdim=True) == 1
        context.suspects = context.suspects | positive
        return scores.where(~positive, scores.flip(1))


def warnings_of(keys, out, **settings):
    notes = train(**keys, out=out, seed=0, rounds=2, defense="none", **settings)["notes"]
    return " ".join(note for note in notes if note.startswith("Warning"))


def test_harm_is_warned_of(tmp_path, quick):
    warnings = warnings_of(tables(600), tmp_path, hooks=[Ruin])
    assert "all parties together score below 'a' alone" in warnings
    assert "suspects gather in the class '1': 'a'" in warnings


@pytest.mark.parametrize("values", [[0, 1], [0, 1, 2], np.linspace(0, 1, 99)], ids=len)
def test_a_model_without_signal_is_called_no_better_than_guessing(tmp_path, quick, values):
    keys = tables(600)
    keys["labels"]["y"] = np.random.default_rng(2).choice(values, 600)
    assert "no better than guessing" in warnings_of(keys, tmp_path)


def test_the_target_is_checked_on_the_rows_that_match(tmp_path, quick):
    keys = tables(parties="a")
    party, positive = keys["parties"]["a"], keys["labels"]["y"] == 1
    with pytest.raises(VflError, match=r"only one class, '1', in the .* rows that match"):
        train(**keys | {"parties": {"a": party[positive]}}, out=tmp_path / "one")
    few = pd.concat([party[positive], party[~positive][:6]])
    notes = train(**keys | {"parties": {"a": few}}, out=tmp_path / "few", rounds=1, seed=0)["notes"]
    assert any("Rare classes" in note and "'0'" in note for note in notes)
