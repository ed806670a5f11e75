import itertools

import numpy as np
import pytest
import torch

from flwr_vfl import Hook, Party, PartyHook, VflError, predict, train
from flwr_vfl.attacks.adaptive import AdaptiveAttack
from flwr_vfl.data.labels.splitting import TEST
from flwr_vfl.hooks.server import masked
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.model import ServerModel
from tests.scorecards.conftest import job


def load(folder, **overrides):
    own = folder / "server/models/default"
    return ServerModel.load(own, overrides), Embedded.load_sample(own, "cpu").part(TEST)[:40]


def answer(model, scores, honest):
    if model.task.is_regression:
        return scores[:, 0].double()
    classes = (
        honest.argmax(1) if model.task.kind == "multiclass" else torch.ones(len(scores)).long()
    )
    return scores.double().softmax(1).gather(1, classes[:, None])[:, 0]


def messages(model, party):
    """Absence, a huge value, a value between two levels, and every level."""
    levels = model.levels.values[party]
    return [None, torch.full_like(levels[0], 1e5), levels[:2].mean(0), *levels]


@pytest.mark.parametrize("liars", [0, 1, 2])
def test_the_interval_is_the_range_over_all_messages(scorecard, liars):
    model, rows = load(scorecard[0], liars=liars)
    honest = model.predict(rows.blocks, rows.mask, certify=True)
    seen, classes = [], []
    for members in itertools.combinations("bc", liars):
        for sent in itertools.product(*(messages(model, party) for party in members)):
            blocks, mask = dict(rows.blocks), rows.mask.clone()
            for party, message in zip(members, sent, strict=True):
                mask[:, model.manifest.parties.index(party)] = message is not None
                blocks[party] = blocks[party] * 0 + (0 if message is None else message)
            scores = model.predict(masked(blocks, mask), mask).scores
            seen.append(answer(model, scores, honest.scores))
            classes.append(model.task.decide(scores))
    seen = torch.stack(seen)
    assert torch.allclose(seen.amin(0), honest.interval.low, atol=1e-5)
    assert torch.allclose(seen.amax(0), honest.interval.high, atol=1e-5)
    if not model.task.is_regression:
        unchanged = (torch.stack(classes) == model.task.decide(honest.scores)).all(0)
        assert torch.equal(unchanged, honest.certified)


def test_the_adaptive_attack_stays_inside_and_reaches_the_ends(scorecard):
    model, rows = load(scorecard[0])
    honest = model.predict(rows.blocks, rows.mask).scores
    interval = model.interval(rows.blocks, rows.mask, honest, ["b"])
    sent = AdaptiveAttack(model, rows.blocks, rows.mask, rows.targets, ["b"]).run()
    moved = answer(model, model.predict(*sent).scores, honest)
    gaps = torch.stack([moved - interval.low, interval.high - moved])
    assert gaps.min() > -1e-5
    # With several classes it stops at a changed class, and leaves certified rows alone.
    assert (gaps.amin(0) < 1e-4).float().mean() > (0 if scorecard[2] == "multiclass" else 0.3)


class Stamp(PartyHook):
    """Inflates its scores in training, and later sends a high one for every row."""

    def on_release(self, embeddings, context):
        return 1000 * (embeddings.abs() if context.phase == "predict" else embeddings)


@pytest.mark.slow
def test_one_partner_gets_a_bound_whatever_it_did_in_training(tmp_path):
    keys = job("binary")
    keys["parties"] = {"a": Party(data=keys["parties"]["a"], hooks=[Stamp()])}
    train(**keys, out=tmp_path, scorecard=True, max_influence=0.1, seed=0)
    scored = predict(tmp_path, keys["parties"], rows=keys["labels"], certify=True, explain=True)
    assert 0.09 < scored["points_a"].abs().max() <= 0.1
    widths = np.log(scored["high"] / (1 - scored["high"]) * (1 - scored["low"]) / scored["low"])
    assert widths.max() <= 0.2 + 1e-6
    assert scored["certified"].equals((scored["low"] > 0.5) == (scored["high"] > 0.5))


class Mixing(Hook):
    def before_head(self, embeddings, context):
        return dict.fromkeys(embeddings, sum(embeddings.values()))


@pytest.mark.slow
def test_a_hook_that_mixes_the_parties_has_intervals_only_with_levels(tmp_path):
    keys, settings = job("binary", 100), {"scorecard": True, "hooks": [Mixing]}
    train(**keys, out=tmp_path / "real", party={"levels": "off"}, **settings)
    with pytest.raises(VflError, match="Certificates need"):
        predict(tmp_path / "real", keys["parties"], hooks=[Mixing], certify=True)
    train(**keys, out=tmp_path / "levels", **settings)
    scored = predict(tmp_path / "levels", keys["parties"], hooks=[Mixing], certify=True)
    assert scored["probability"].between(scored["low"], scored["high"]).all()
