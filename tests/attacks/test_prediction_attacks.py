"""Lying parties, through the real protocol, against the digits with and without the defence."""

import pandas as pd
import pytest
import torch

from flwr_vfl import Party, PartyContext, PartyHook, VflError, predict, train
from flwr_vfl.attacks import Fgsm, Noise, Scale, SignFlip, Skew, Swap, WhiteBox, Withhold
from flwr_vfl.audit.trials import Trial, held_out
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.model import ServerModel
from tests.federations import party_weights, tables

pytestmark = pytest.mark.slow

ROWS = 120


@pytest.fixture(scope="module")
def undefended(digits, tmp_path_factory):
    out = tmp_path_factory.mktemp("undefended")
    train(**digits, out=out, defense="none", rounds=4, seed=0)
    return out


@pytest.fixture(scope="module")
def ask(digits):
    def ask(folder, hooks=(), **settings):
        parties = dict(digits["parties"])
        for name, hook in dict(hooks).items():
            parties[name] = Party(data=parties[name], hooks=[hook])
        rows = digits["labels"][:ROWS]
        told = predict(folder, parties, rows=rows[["id"]], **settings)
        return told.assign(right=told["prediction"] == rows["digit"].astype(str))

    return ask


def trial_of(folder, **settings):
    own = folder / "server" / "models" / "default"
    data = Embedded.load_sample(own, torch.device("cpu"))
    return Trial(ServerModel.load(own), data, held_out(data, ROWS), **settings)


@pytest.mark.parametrize(
    "lie",
    [Scale(factor=30), SignFlip(factor=-10), Noise(), Swap(known=["0000", "0010"], factor=10)],
    ids=lambda lie: type(lie).__name__,
)
def test_each_crude_lie_ruins_the_undefended_model_and_is_caught(
    ask, undefended, digits_model, lie
):
    assert ask(undefended, {"nw": lie})["right"].mean() < ask(undefended)["right"].mean() - 0.25
    defended = ask(digits_model, {"nw": lie})
    assert defended["right"].mean() > 0.85
    assert (defended["suspects"] == "nw").mean() > 0.9


def test_fgsm_hurts_more_than_nothing_and_steers_when_targeted(ask, undefended, digits):
    knows = {"folder": undefended, "data": digits["parties"], "epsilon": 2.0}
    honest = ask(undefended)
    assert ask(undefended, {"nw": Fgsm(**knows)})["right"].mean() < honest["right"].mean() - 0.2
    steered = ask(undefended, {"nw": Fgsm(**knows, target="3")})
    assert (steered["prediction"] == "3").mean() > (honest["prediction"] == "3").mean() + 0.1


def test_a_white_box_party_gets_any_class_from_the_undefended_model(ask, undefended, digits):
    attack = WhiteBox(folder=undefended, data=digits["parties"], target="7")
    assert (ask(undefended, {"se": attack})["prediction"] == "7").all()


def test_colluders_may_lie_and_stay_away_together(ask, digits_model, digits):
    knows = {"folder": digits_model, "data": digits["parties"]}
    alone = ask(digits_model, {"nw": WhiteBox(**knows)})
    both = WhiteBox(**knows, liars=["nw"], absent=["se"])
    together = ask(digits_model, {"nw": both, "se": both})
    assert together["right"].mean() < alone["right"].mean() - 0.1
    assert together["missing"].str.contains("se").any()


def test_a_white_box_party_changes_no_certified_class(ask, digits_model, digits):
    honest = ask(digits_model, certify=True)
    attack = WhiteBox(folder=digits_model, data=digits["parties"], certify=True)
    changed = ask(digits_model, {"ne": attack}, certify=True)["prediction"] != honest["prediction"]
    assert honest["certified"].mean() > 0.4
    assert changed.any()
    assert not (changed & honest["certified"]).any()


def test_the_adaptive_attack_takes_the_undefended_model_to_zero(undefended):
    assert trial_of(undefended).run("adaptive", ["sw"])["accuracy"] == 0


def test_the_adaptive_attack_beats_the_fixed_ones_and_never_a_certificate(digits_model):
    trial = trial_of(digits_model, certify=True)
    adaptive = trial.run("adaptive", ["sw"])
    assert trial.certified() <= adaptive["accuracy"] < trial.run("swap x1", ["sw"])["accuracy"]
    assert adaptive["certificates_broken"] == 0


def test_lying_in_training_changes_no_certificate_that_the_other_parties_give(tmp_path, quick):
    keys = tables(parties="abcd", classes=3)
    skewing = Party(data=keys["parties"]["a"], hooks=[Skew(phases=["train", "validation"])])
    told = []
    for name, party in (("honest", keys["parties"]["a"]), ("skewed", skewing)):
        parties = keys["parties"] | {"a": party}
        train(
            **keys | {"parties": parties}, out=tmp_path / name, schedule="epoch", rounds=3, seed=0
        )
        others = {other: keys["parties"][other] for other in "bcd"}
        frame = predict(tmp_path / name, others, certify=True)
        told.append(frame.loc[frame["certified"], ["id", "prediction"]])
    assert len(told[0]) > 100
    pd.testing.assert_frame_equal(*told)


class Garbage(PartyHook):
    def __init__(self, spoil):
        self.spoil = spoil

    def on_release(self, embeddings, context):
        return self.spoil(embeddings)


@pytest.mark.parametrize(
    "hook",
    [
        Withhold(),
        Garbage(lambda block: block + torch.inf),
        Garbage(lambda block: block + 1e30),
        Garbage(lambda block: block[:, 1:]),
        Garbage(lambda block: block[1:]),
    ],
    ids=["nan", "infinite", "huge", "narrow", "short"],
)
def test_unusable_embeddings_count_as_that_party_missing(ask, digits, digits_model, hook):
    told = ask(digits_model, {"nw": hook})
    others = {name: data for name, data in digits["parties"].items() if name != "nw"}
    without = predict(digits_model, others, rows=told[["id"]])
    assert (told["missing"] == "nw").all()
    assert told["probability"].equals(without["probability"])


@pytest.mark.parametrize("defense", ["rvfr", "none"])
@pytest.mark.parametrize("schedule", ["epoch", "batch"])
def test_unusable_embeddings_in_training_reach_no_weights(tmp_path, quick, defense, schedule):
    keys = tables()
    liar = Withhold(phases=["train", "validation", "test"], share=0.3)
    keys["parties"]["a"] = Party(data=keys["parties"]["a"], hooks=[liar])
    metrics = train(**keys, out=tmp_path, defense=defense, schedule=schedule, rounds=3, seed=0)
    assert metrics["parties"]["a"]["invalid_embeddings"] > 0
    assert any("'a' sent" in note for note in metrics["notes"])
    head = ServerModel.load(tmp_path / "server" / "models" / "default").head.state_dict()
    for weights in (head, *(party_weights(tmp_path, name) for name in "abc")):
        assert all(tensor.isfinite().all() for tensor in weights.values())
    assert metrics["test"]["auc"] > 0.8


def test_an_attack_does_not_quietly_stay_honest():
    embeddings, context = torch.eye(2), PartyContext("predict", ["1", "2"], torch.zeros(0))
    assert Swap(known=[1], factor=3).on_release(embeddings, context).tolist() == [[3, 0]] * 2
    with pytest.raises(VflError, match="phases"):
        Scale(phases=["prediction"])
