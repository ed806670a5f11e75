import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import average_precision_score

from flwr_vfl import Estimator, Hook, Party, VflError, predict, train
from flwr_vfl.simulation.training import run_job
from tests.federations import grid_of, make_job, tables
from tests.scorecards.conftest import job


def table(**columns):
    return pd.DataFrame(columns).rename_axis("id")


def fit(out, y, parties, **settings):
    keys = {"labels": table(y=y), "target": "y", "parties": parties, "scorecard": True, "seed": 0}
    return train(**keys | settings, out=out)


class Listener(Hook):
    """Keeps what each party released last."""

    def __init__(self, seen):
        self.seen = seen

    def on_embeddings(self, embeddings, context):
        for (party, block), held in zip(embeddings.items(), context.mask.T, strict=True):
            self.seen[party] = block[held]
        return embeddings


@pytest.mark.slow
def test_seven_exchanges_give_one_model_in_one_process_or_many(tmp_path, quick):
    keys, results = job("binary", 300), []
    for resident in (True, False):
        own = make_job(keys, tmp_path / str(resident), scorecard=True)
        metrics = run_job(own, grid_of(own, resident))
        results.append(predict(own.out, keys["parties"], rows=keys["labels"]))
    assert metrics["exchanges"] == 7
    assert not any("infer the training labels" in note for note in metrics["notes"])
    assert results[0].equals(results[1])


class Kill(Hook):
    is_armed = False

    def fit(self, embeddings, context):
        if Kill.is_armed:
            raise KeyboardInterrupt


@pytest.mark.slow
def test_a_scorecard_survives_a_kill(tmp_path, monkeypatch):
    keys = job("regression", 250) | {
        "scorecard": True,
        "defense": "none",
        "seed": 0,
        "hooks": [Kill],
    }
    metrics = train(**keys, out=tmp_path / "whole")
    monkeypatch.setattr(Kill, "is_armed", True)
    with pytest.raises(KeyboardInterrupt):
        train(**keys, out=tmp_path / "killed")
    monkeypatch.undo()
    assert train(**keys, out=tmp_path / "killed")["test"] == metrics["test"]


@pytest.mark.slow
def test_a_party_of_noise_that_could_memorise_gets_almost_no_points(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=1500)
    parties = {"a": table(x=x), "noise": pd.DataFrame(rng.normal(size=(1500, 20))).add_prefix("n")}
    parties["noise"].index.name = "id"
    fit(tmp_path, (2 * x > rng.logistic(size=1500)).astype(int), parties, gradient_epsilon="off")
    spread = predict(tmp_path, parties, explain=True).filter(like="points_").std()
    assert spread["points_noise"] < 0.1 * spread["points_a"]


@pytest.mark.parametrize("rows", [12, 40])
def test_very_few_rows_train(tmp_path, rows):
    x = np.linspace(-1, 1, rows)
    fit(tmp_path, (x > 0).astype(int), {"a": table(x=x)})
    chance = predict(tmp_path, {"a": table(x=x)})["probability"]
    assert chance.iloc[-1] > chance.iloc[0]


@pytest.mark.slow
def test_categories_and_gaps_are_learnt_as_such(tmp_path):
    rng = np.random.default_rng(0)
    kind, gap = rng.integers(30, size=1500), rng.random(1500) < 0.3
    frame = table(kind=[f"k{k}" for k in kind], x=np.where(gap, np.nan, rng.normal(size=1500)))
    assert fit(tmp_path, ((kind % 2 == 0) | gap).astype(int), {"a": frame})["test"]["auc"] > 0.99


@pytest.mark.slow
def test_a_monotone_column_never_lowers_the_probability(tmp_path):
    x = np.random.default_rng(0).uniform(0, 10, 1000)
    y, grid = (x + 3 * np.sin(2 * x) > 5).astype(int), table(x=np.linspace(-1, 11, 200))
    falls = {}
    for name, monotone in (("free", {}), ("rising", {"X": 1})):
        fit(tmp_path / name, y, {"a": Party(data=table(x=x), monotone=monotone)})
        falls[name] = predict(tmp_path / name, {"a": grid})["probability"].diff().min()
    assert falls["free"] < -0.1
    assert falls["rising"] >= 0


@pytest.mark.slow
def test_levels_keep_a_rare_class_and_a_tail_apart(tmp_path):
    def accounts(rows, seed):
        rng = np.random.default_rng(seed)
        risk, fraud = rng.normal(size=rows), rng.random(rows) < 0.005
        bank = table(amount=np.exp(0.5 * rng.normal(size=rows) + 3 * fraud), risk=risk)
        y = np.where(fraud, "fraud", np.where(risk + rng.normal(size=rows) > 0, "late", "good"))
        return y, {"bank": bank, "shop": table(risk=risk + rng.normal(size=rows))}

    (y, parties), (truth, new) = accounts(8000, 0), accounts(8000, 1)
    fit(tmp_path / "three", y, parties)
    is_flagged = predict(tmp_path / "three", new)["prediction"] == "fraud"
    assert is_flagged[truth == "fraud"].mean() > 0.9
    assert (truth[is_flagged] == "fraud").mean() > 0.85
    fit(tmp_path / "two", y == "fraud", parties)
    chance = predict(tmp_path / "two", new)["probability"]
    assert average_precision_score(truth == "fraud", chance) > 0.92


@pytest.mark.parametrize(
    "settings",
    [
        {"schedule": "one-shot"},
        {"learner": "trees", "defense": "none"},
        {"head": "additive"},
        {"head": "additive", "defense": "none"},
        {"schedule": "one-shot", "party": {"levels": 4}, "defense": "none"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_part_also_works_alone(tmp_path, settings, quick):
    keys = tables(250, "ab")
    keys["labels"]["own"] = keys["parties"]["a"]["x0"]
    assert train(**keys, out=tmp_path, seed=0, rounds=2, **settings)["test"]["auc"] > 0.9
    assert len(predict(tmp_path, keys["parties"], rows=keys["labels"], explain=True)) == 250


@pytest.mark.slow
def test_false_gradients_get_no_more_values_than_the_levels(tmp_path, quick):
    class Noise(Hook):
        def on_gradients(self, gradients, context):
            return {
                p: torch.randn(g.shape, generator=context.generator) for p, g in gradients.items()
            }

    keys, seen = tables(200, "ab"), {}
    parties = {"a": Party(data=keys["parties"]["a"], levels=4)}
    parties["b"] = Party(data=keys["parties"]["b"], levels="off")
    hooks = [lambda: Listener(seen), Noise()]
    settings = {"schedule": "one-shot", "rounds": 2, "defense": "none", "hooks": hooks}
    train(**keys | {"parties": parties}, out=tmp_path, **settings)
    predict(tmp_path, tables(200, "ab", seed=1)["parties"], hooks=hooks)
    assert len(seen["a"].unique(dim=0)) <= 4 < 190 < len(seen["b"].unique(dim=0))
    stricter = {"a": Party(data=keys["parties"]["a"], levels=2)}
    with pytest.raises(VflError, match="without 'levels' of 2"):
        predict(tmp_path, stricter, hooks=hooks)


class LeastSquares(Estimator):
    def fit(self, train, held_out):
        self.slopes = np.linalg.lstsq(train.inputs, train.targets - train.targets.mean(0))[0]

    def predict(self, inputs):
        return inputs @ self.slopes

    def state_dict(self):
        return {"slopes": torch.from_numpy(self.slopes)}

    def load_state_dict(self, state):
        self.slopes = state["slopes"].numpy()


@pytest.mark.slow
def test_a_user_plugs_in_a_learner(tmp_path):
    keys = job("regression")
    metrics = train(**keys, out=tmp_path, scorecard=True, learner=LeastSquares, seed=0)
    assert metrics["test"]["r2"] > 0.8
    again = {"learner": LeastSquares, "party": {"learner": LeastSquares}}
    assert (
        len(predict(tmp_path, keys["parties"], rows=keys["labels"], explain=True, **again)) == 700
    )


@pytest.mark.slow
def test_weights_reach_the_parties_trees(tmp_path):
    rng = np.random.default_rng(0)
    x, heavy = rng.normal(size=1000), np.arange(1000) % 4 == 0
    labels = table(y=((x > 0) == heavy).astype(int), w=np.where(heavy, 30, 1))
    fit(tmp_path, [], {"a": table(x=x)}, labels=labels, weight="w")
    assert predict(tmp_path, {"a": table(x=[-1.0, 1.0])})["prediction"].tolist() == ["0", "1"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scorecard": False, "max_influence": 0.1}, "needs --scorecard"),
        ({"party": {"monotone": {"x9": 1}}}, "x9"),
        ({"party": {"monotone": {"x0": 1}}, "schedule": "epoch"}, "only a scorecard's"),
        ({"party": {"reason_codes": {"x9": "R"}}}, "x9"),
        ({"party": {"monotone": {"x0": 1}, "learner": "bottom"}}, "needs learner = 'trees'"),
        ({"schedule": "batch"}, "batch schedule"),
        ({"learner": "forest"}, "'bottom', 'trees'"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, settings, message):
    with pytest.raises(VflError, match=message):
        train(**tables(60, "a"), out=tmp_path, **{"scorecard": True} | settings)
