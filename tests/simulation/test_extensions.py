"""Users' own modules and hooks, and the image bottoms, from training to prediction."""

import numpy as np
import pytest
import torch
from torch import nn

from flwr_vfl import Hook, Party, PartyHook, VflError, predict, train
from flwr_vfl.randomness import seeded
from tests.federations import party_weights, tables

pytestmark = pytest.mark.usefixtures("quick")

OWN_CODE = """
import torch
from torch import nn
from flwr_vfl import Hook, PartyHook

def bottom(shape, width, hidden):
    return nn.Sequential(nn.Linear(shape[0], hidden), nn.BatchNorm1d(hidden), nn.Linear(hidden, 3))

class Largest(Hook):
    def fit(self, embeddings, context):
        self.limit = max(block.abs().max() for block in embeddings.values())

    def after_head(self, scores, context):
        context.suspects = torch.stack(
            [context.received[party].abs().amax(1) > 5 * self.limit for party in "ab"], dim=1
        )
        return scores

    def state_dict(self):
        return {"limit": self.limit} if hasattr(self, "limit") else {}

    def load_state_dict(self, state):
        self.limit = state["limit"]

class Shout(PartyHook):
    def __init__(self, id):
        self.id = id

    def on_release(self, embeddings, context):
        loud = [context.phase == "predict" and id == self.id for id in context.ids]
        return embeddings + 1000 * torch.tensor(loud)[:, None]
"""


def test_code_named_in_the_settings_is_found_again_by_predict(tmp_path, monkeypatch):
    (tmp_path / "own_code.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    keys, out = tables(100, "ab"), tmp_path / "model"
    own = {
        "data": keys["parties"]["a"],
        "bottom": {"use": "own_code:bottom", "settings": {"hidden": 7}},
        "hooks": [{"use": "own_code:Shout", "settings": {"id": "00005"}}],
    }
    settings = {"head": nn.Linear, "hooks": ["own_code:Largest"], "defense": "none", "rounds": 2}
    train(**keys | {"parties": keys["parties"] | {"a": own}}, out=out, seed=0, **settings)
    assert party_weights(out, "a")["0/0.0.weight"].shape == (7, 4)
    scored = predict(out, keys["parties"]).query("suspects != ''")
    assert scored[["id", "suspects"]].to_numpy().tolist() == [["00005", "a"]]


@pytest.mark.slow
def test_objects_are_copied_and_must_be_passed_again(tmp_path):
    keys = tables(100, "ab")
    with seeded(0):
        frozen = nn.Linear(4, 6).requires_grad_(False)
        head = nn.Sequential(nn.BatchNorm1d(3 + 16), nn.Linear(3 + 16, 2))
    bottom = nn.Sequential(frozen, nn.Dropout(0.1), nn.LazyLinear(3))
    untouched = head[1].weight.clone()
    parties = keys["parties"] | {"a": Party(data=keys["parties"]["a"], bottom=bottom)}
    keys |= {"parties": parties, "schedule": "epoch"}
    metrics = train(**keys, out=tmp_path, head=head, seed=0, rounds=2)
    keys = tables(100, "ab")
    assert head[1].weight.equal(untouched)
    assert party_weights(tmp_path, "a")["0.weight"].equal(frozen.weight)
    assert metrics["test"]["auc"] > 0.8
    assert len(predict(tmp_path, parties, head=head)) == 100
    for incomplete in ({"parties": parties}, {"parties": keys["parties"], "head": head}):
        with pytest.raises(VflError, match="Pass it again"):
            predict(tmp_path, **incomplete)


def test_a_hook_that_stops_a_partys_gradients_stops_its_learning(tmp_path):
    class Starve(Hook):
        def on_gradients(self, gradients, context):
            return gradients | {"a": torch.zeros_like(gradients["a"])}

    layer = nn.Linear(4, 2)
    settings = {"party": {"bottom": layer}, "hooks": [Starve()], "early_stopping": 0}
    train(**tables(60, "ab"), schedule="epoch", out=tmp_path, defense="none", rounds=1, **settings)
    unmoved = [party_weights(tmp_path, name)["weight"].equal(layer.weight) for name in "ab"]
    assert unmoved == [True, False]


@pytest.mark.parametrize("bottom", ["cnn", "mixer", "resnet"])
@pytest.mark.slow
def test_an_image_bottom_predicts_as_it_was_scored(tmp_path, bottom):
    generator, labels = np.random.default_rng(0), tables(24)["labels"]
    labels["split"] = ["train"] * 12 + ["test"] * 12
    images = (
        generator.integers(100, size=(24, 4, 4, 3))
        + 100 * labels["y"].to_numpy()[:, None, None, None]
    )
    parties = {"a": (labels["id"], images.astype(np.uint8))}
    settings = {"split_column": "split", "party": {"bottom": bottom}, "defense": "none"}
    settings["schedule"] = "epoch"
    metrics = train(
        labels=labels, target="y", parties=parties, out=tmp_path, rounds=1, seed=0, **settings
    )
    right = predict(tmp_path, parties)["prediction"].astype(int) == labels["y"]
    assert right[12:].mean() == metrics["test"]["accuracy"]
    assert metrics["test"]["auc"] > 0.9


class Broken(PartyHook):
    def on_release(self, embeddings, context):
        raise ValueError("first line\nsecond line")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"party": {"bottom": nn.Linear(9, 2)}}, r"Party 'a'.*cannot take rows of shape \(4,\)"),
        ({"party": {"bottom": nn.Flatten(0)}}, "one vector per row"),
        ({"party": {"bottom": nn.Identity()}}, "no weights to train"),
        ({"party": {"bottom": "cnn"}}, "needs images"),
        (
            {"party": {"hooks": [Broken]}, "schedule": "epoch"},
            "ValueError: first line second line.*in on_release",
        ),
        ({"party": {"hooks": [Hook]}}, "gave a Hook, not a PartyHook"),
        ({"head": nn.Linear(1, 1)}, "gives 1 numbers per row, and this task needs 2"),
        ({"head": nn.AdaptiveAvgPool1d(2)}, "no weights to train"),
        ({"head": {"use": "mlp", "settings": {"hidden": torch.ones(1)}}}, "should be JSON"),
    ],
)
def test_code_that_does_not_fit_is_refused_before_training(tmp_path, settings, message):
    with pytest.raises(VflError, match=message):
        train(**tables(30, "a"), out=tmp_path / "model", **settings)
    assert not list(tmp_path.iterdir())
