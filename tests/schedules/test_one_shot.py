"""The default schedule: what crosses, what it costs the labels, and what learners make of it."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score, roc_auc_score
from torch import nn

from flwr_vfl import Hook, PartyHook, VflError, predict, train
from flwr_vfl.privacy.accountant import composed, mu_of
from flwr_vfl.protocol.envelope import STEP, verify
from flwr_vfl.protocol.messages import Step
from flwr_vfl.protocol.refusals import RefusedError
from flwr_vfl.protocol.sums import GRADIENT_STEPS, SumsShape
from flwr_vfl.schedules import unpack_request
from flwr_vfl.schedules.one_shot import OneShotTeam
from flwr_vfl.simulation.job import strategy_of
from flwr_vfl.simulation.parties import local_grid, party_node
from flwr_vfl.simulation.training import run_job
from tests.federations import grid_of, make_job, record, tables


def table(**columns):
    return pd.DataFrame(columns).rename_axis("id")


def requests_of(job):
    """Train, and return the requests that the parties got."""
    crossed = record(grid := grid_of(job))
    run_job(job, grid)
    return crossed[::2]


def steps_in(requests):
    return [unpack_request(Step, m.content) for m in requests if m.metadata.message_type == STEP]


@pytest.mark.usefixtures("quick")
@pytest.mark.slow
def test_encrypted_and_plain_sums_give_the_same_predictions_in_seven_exchanges(tmp_path):
    keys, predictions = tables(parties="a", classes=3), []
    for matching, field in (("plain", "integers"), ("private", "ciphertexts")):
        job = make_job(keys, tmp_path / matching, matching=matching, rounds=1)
        requests = requests_of(job)
        steps = steps_in(requests)
        assert len(requests) == 7
        assert all(step.gradient is None and step.sample_weights is None for step in steps)
        given = [
            {n for n in ("integers", "ciphertexts") if getattr(s, n) is not None} for s in steps
        ]
        assert given == [{field}, {field}, set()]
        predictions.append(predict(job.out, keys["parties"]))
    assert predictions[0].equals(predictions[1])


def labelled(kind, rng):
    y = {
        "binary": rng.random(400) < 0.1,
        "multiclass": rng.integers(5, size=400),
        "regression": np.exp(3 * rng.normal(size=400)),
    }[kind]
    return table(y=y, w=rng.choice([0, 1, 30], 400))


class Amplify(Hook):
    def on_gradients(self, gradients, context):
        return {party: 50 * gradient - 7 for party, gradient in gradients.items()}


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("kind", ["binary", "multiclass", "regression"])
def test_all_that_a_party_is_sent_spends_the_budget_exactly(kind, tmp_path, monkeypatch):
    """Other labels and weights change only the noisy fields, and each row by a bounded amount."""
    monkeypatch.setattr("secrets.token_hex", lambda size: "ab" * size)
    party, runs = table(x=np.random.default_rng(0).normal(size=400)), []
    for seed in (1, 2):
        keys = {"labels": labelled(kind, np.random.default_rng(seed)), "target": "y"}
        settings = {"weight": "w", "hooks": [Amplify], "defense": "none", "task": kind}
        runs.append(
            requests_of(
                make_job(keys | {"parties": {"a": party}}, tmp_path / f"{seed}", **settings)
            )
        )
    for first, second in zip(*runs, strict=True):
        (header, arrays), (other_header, others) = verify(first.content), verify(second.content)
        assert header == other_header
        assert {n for n in arrays if arrays[n].data != others[n].data} <= {
            "base",
            "integers",
            "sums",
        }
    step = steps_in(runs[0])[0]
    sensitivity = 2**0.5 if kind == "multiclass" else 1
    assert torch.pdist(step.integers.double()).max() <= sensitivity * GRADIENT_STEPS + 1e-9
    # The rest went to the weights, and to a regression's quantiles.
    spent = sum((sensitivity / deviation) ** 2 for deviation in step.deviations) / mu_of(3) ** 2
    assert spent == pytest.approx(0.96) if kind != "regression" else 0.3 < spent < 0.92


def test_random_labels_cannot_be_read_off_a_partys_model(tmp_path):
    rng = np.random.default_rng(0)
    y, ids = rng.random(400) < 0.5, [f"c{i}" for i in range(400)]
    wide = pd.DataFrame(rng.normal(size=(400, 30))).add_prefix("x").assign(id=ids)
    seen = {}

    class Reader(PartyHook):
        def on_gradients(self, gradient, context):
            seen["auc"] = roc_auc_score([y[ids.index(i)] for i in context.ids], -gradient[:, 0])
            return gradient

    def read(out, **keys):
        labels = pd.DataFrame({"id": ids, "y": y})
        keys |= {"party": {"hooks": [Reader]}, "defense": "none", "seed": 0}
        train(labels=labels, target="y", parties={"a": wide}, out=tmp_path / out, **keys)
        return seen["auc"]

    assert read("private") < 0.7
    assert read("clear", gradient_epsilon="off") == 1


@pytest.mark.usefixtures("quick")
@pytest.mark.slow
def test_a_resumed_training_sends_the_same_noisy_sums_and_a_new_one_does_not(tmp_path, monkeypatch):
    job = make_job(tables(parties="a"), tmp_path, defense="none")
    crossed, receive = record(grid := grid_of(job, resident=False)), OneShotTeam.receive

    def dying(team, replies):
        if team._stage == 1:
            raise KeyboardInterrupt
        receive(team, replies)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(OneShotTeam, "receive", dying)
        strategy_of(job).start(grid)
    (first := strategy_of(job)).start(grid)
    (second := strategy_of(job.model_copy(update={"model": "second"}))).start(grid)
    lost, again, new = (step for step in steps_in(crossed[::2]) if step.stage == 1)
    assert torch.equal(lost.sums, again.sums)
    assert not torch.equal(lost.ciphertexts[:99_999], again.ciphertexts[:99_999])
    assert lost.base == again.base != new.base
    given = [strategy.metrics["privacy"]["parties"]["a"] for strategy in (first, second)]
    assert [(g["trainings"], g["total_epsilon"]) for g in given] == [
        (1, 3),
        (2, round(composed([3, 3]), 3)),
    ]
    assert 0 < first.metrics["privacy"]["bits_per_row"]["a"] <= 5


@pytest.mark.usefixtures("quick")
def test_one_class_among_the_matched_rows_is_refused_only_after_the_party_has_finished(tmp_path):
    keys = tables(parties="a")
    keys["parties"]["a"] = keys["parties"]["a"][keys["labels"].y == 1]
    job = make_job(keys, tmp_path / "model")
    crossed = record(grid := grid_of(job))
    with pytest.raises(VflError, match="class"):
        run_job(job, grid)
    assert len(crossed) == 2 * 7
    assert not job.out.exists()


@pytest.mark.parametrize("change", [{"features": 4096}, {"sums": None}, {"sums": torch.zeros(9)}])
def test_too_many_or_unreadable_sums_stop_the_training_by_name(change, tmp_path, monkeypatch):
    receive = OneShotTeam.receive

    def changed(team, replies):
        receive(team, {party: reply.model_copy(update=change) for party, reply in replies.items()})

    monkeypatch.setattr(OneShotTeam, "receive", changed)
    with pytest.raises(VflError, match="'a' sent an answer whose sums cannot be read"):
        run_job(make_job(tables(parties="a"), tmp_path))


def own_module(shape, width):
    return nn.Sequential(nn.Linear(shape[0], 16), nn.Tanh(), nn.Linear(16, width))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("party", "kind"),
    [
        ({}, "regression"),
        ({"learner": "trees", "monotone": {"u": 1}}, "regression"),
        ({"learner": "trees"}, "multiclass"),
        ({"bottom": "mlp"}, "multiclass"),
        ({"bottom": own_module}, "binary"),
    ],
)
def test_every_learner_learns_an_interaction_from_sums(party, kind, tmp_path):
    u, v = np.random.default_rng(0).normal(size=(2, 2000))
    value = u + 0.8 * np.abs(u + 3) * np.sign(v) / 3
    y = {"regression": value, "binary": value > 0, "multiclass": np.digitize(value, [-0.7, 0.7])}
    keys = {"party": party, "out": tmp_path, "seed": 0, "defense": "none"}
    test = train(labels=table(y=y[kind]), target="y", parties={"a": table(u=u, v=v)}, **keys)[
        "test"
    ]
    assert test.get("r2", test.get("accuracy")) > 0.85


@pytest.mark.slow
def test_weights_decide_which_rows_a_party_learns_from(tmp_path):
    rng = np.random.default_rng(0)
    (u, v), is_heavy = rng.normal(size=(2, 3000)), rng.random(3000) < 0.3
    labels = table(y=np.where(is_heavy, u, v), w=np.where(is_heavy, 100, 1))
    party = {"a": table(u=u, v=v)}
    train(labels=labels, target="y", parties=party, weight="w", out=tmp_path, seed=0)
    assert r2_score(u, predict(tmp_path, party).prediction.astype(float)) > 0.85


@pytest.mark.slow
def test_forty_classes_are_learnt(tmp_path):
    rng = np.random.default_rng(0)
    kind = rng.integers(40, size=3000)
    x = pd.DataFrame(4 * rng.normal(size=(40, 8))[kind] + rng.normal(size=(3000, 8)))
    labels, party = table(y=[f"k{k}" for k in kind]), {"a": x.add_prefix("x").rename_axis("id")}
    keys = {"out": tmp_path, "seed": 0, "defense": "none"}
    assert train(labels=labels, target="y", parties=party, **keys)["test"]["accuracy"] > 0.85


@pytest.mark.usefixtures("quick")
def test_a_repeated_stage_has_new_masks_for_other_features_and_is_counted(tmp_path):
    job = make_job(tables(parties="a"), tmp_path, party={"max_versions_per_month": 1}, wire="int8")
    node, answers = party_node(job, "a"), []
    answer = node.answer

    def asking_again(request, run=0):
        if isinstance(request, Step):
            for number in range(9):
                base = request.base * 0.99 ** max(0, number - 1)
                again = request.model_copy(update={"number": 1 + number, "base": base})
                answers.append(answer(again)[0].sums)
            with pytest.raises(RefusedError, match="8 requests for sums"):
                answer(request.model_copy(update={"number": 20, "base": base / 2}))
            raise KeyboardInterrupt
        return answer(request, run)

    node.answer = asking_again
    with pytest.raises(KeyboardInterrupt):
        run_job(job, local_grid([node]))
    assert torch.equal(answers[0], answers[1])
    difference = (answers[2] - answers[1]) % (modulus := SumsShape(210, 1).modulus)
    assert torch.minimum(difference, modulus - difference).median() > modulus / 8


@pytest.mark.usefixtures("quick")
def test_a_model_from_before_the_ledger_counts_as_a_clear_gradient(tmp_path):
    job = make_job(tables(parties="a"), tmp_path, defense="none", wire="int8")
    assert run_job(job)["privacy"]["parties"]["a"]["total_epsilon"] == 3
    (tmp_path / "server/privacy.json").unlink()
    later = strategy_of(job.model_copy(update={"model": "later"}))
    later.settings = later.settings.simulated(encrypts=False)
    later.start(grid_of(job))
    assert later.metrics["privacy"]["parties"]["a"].items() >= {
        ("trainings", 2),
        ("total_epsilon", None),
    }


@pytest.mark.parametrize(
    "keys", [{"defense": "sparsify"}, {"schedule": "epoch", "gradient_epsilon": 1}]
)
def test_a_budget_that_could_not_hold_is_refused(keys, tmp_path):
    with pytest.raises(VflError, match="gradient_epsilon"):
        train(**tables(parties="a"), out=tmp_path, **keys)
