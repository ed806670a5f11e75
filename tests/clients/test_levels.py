from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import torch

from flwr_vfl import Job, Party, PartyHook, VerticalStrategy, VflError, predict, train
from flwr_vfl.clients.levels import Quantiser, level_count
from flwr_vfl.clients.model import PartyModel, Record, newest_model
from flwr_vfl.clients.node import PartyNode
from flwr_vfl.clients.reasons import ReasonCodes
from flwr_vfl.clients.releases import bits_revealed
from flwr_vfl.clients.store import Store
from flwr_vfl.models.levels import fit_levels, nearest_level
from flwr_vfl.protocol.refusals import RefusedError
from flwr_vfl.simulation.parties import local_grid
from tests.federations import tables

KEYS = tables(200, "a")
DATA = KEYS["parties"]["a"]


def train_with(folder, model="default", schedule="one-shot", **settings):
    """Train against a party that has only these settings of its own, and return its store."""
    data = DATA[len(model) :]  # Other rows for each name, or the models would be one version.
    node = PartyNode("a", Party(data=data, learner="trees", **settings), Store(folder / "a"))
    holder = {"store": folder / "holder", "model": model, "schedule": schedule, "defense": "none"}
    strategy = VerticalStrategy(
        labels=KEYS["labels"], target="y", parties=["a"], matching="plain", **holder
    )
    strategy.start(local_grid([node]), num_rounds=1)
    return node.store


@pytest.mark.parametrize("classes", [3, 10, 100, 256])
def test_the_default_has_a_level_for_every_class(classes):
    labels = torch.arange(3 * classes) % classes
    scores = 5.0 * torch.eye(classes)[labels]
    scores += 0.05 * torch.randn(scores.shape, generator=torch.Generator().manual_seed(0))
    quantiser = Quantiser("softmax")
    levels = quantiser.place(scores, level_count("auto", classes))
    assert len(levels) <= 256
    assert torch.equal(levels[quantiser.nearest(scores, levels)].argmax(1), labels)


def test_levels_lie_where_the_loss_changes_and_each_has_a_row():
    generator = torch.Generator().manual_seed(0)
    safe, rare = (torch.randn(rows, 1, generator=generator) for rows in (100_000, 60))
    scores = torch.cat([1.5 * safe - 9, 2 * rare])

    def excess_loss(levels):
        chosen, chances = nearest_level(scores, levels), scores.sigmoid()
        assert len(chosen.unique()) == len(levels) <= 24
        loss = torch.nn.functional.binary_cross_entropy_with_logits
        return loss(levels[chosen], chances, reduction="sum") - loss(
            scores, chances, reduction="sum"
        )

    placed = Quantiser("logistic", offset=-7).place(scores + 7, level_count("auto", 1)) - 7
    assert excess_loss(placed) < excess_loss(fit_levels(scores, 24)) / 2


@pytest.mark.parametrize("schedule", ["epoch", "batch"])
def test_other_schedules_are_refused_until_levels_are_off(tmp_path, schedule):
    for settings in ({}, {"levels": 8}):
        with pytest.raises(VflError, match='levels = "off"'):
            train_with(tmp_path, schedule=schedule, **settings)
    assert not Store(tmp_path / "a").read_log("release")
    parties = {"a": DATA, "b": Party(data=DATA, levels=8)}
    job = Job.parse(KEYS | {"parties": parties, "out": tmp_path, "schedule": schedule}, "")
    assert [party.levels for party in job.parties.values()] == ["off", 8]


@pytest.mark.parametrize("levels", [1, 257, "of", True, 2.5])
def test_a_wrong_value_is_told_the_choices(levels):
    with pytest.raises(VflError, match='"auto", "off" or a number from 2 to 256'):
        Party(data=DATA, levels=levels)


def test_a_training_is_one_version_and_a_month_has_few(tmp_path, quick, monkeypatch):
    for model in ("one", "next"):
        store = train_with(tmp_path, model, max_versions_per_month=2)
    assert bits_revealed(store) == (2, pytest.approx(2 * np.log2(24)))
    with pytest.raises(VflError, match="max_versions_per_month"):
        train_with(tmp_path, "third", max_versions_per_month=2)
    assert store.read_log("refusal")[-1]["request"].casefold().endswith("start")
    # A training that has released its version may start again, and may not release another.
    store.check_this_month(begun := newest_model(store.folder).name, 2)
    with pytest.raises(RefusedError, match="train again after"):
        store.count_this_month(begun, "other weights", 2)

    class Later(datetime):
        @classmethod
        def now(cls, zone=UTC):
            return datetime.now(zone) + timedelta(days=30, seconds=1)

    monkeypatch.setattr("flwr_vfl.clients.store.datetime", Later)
    train_with(tmp_path, "fourth", max_versions_per_month=2)


def test_an_untrained_model_releases_nothing(tmp_path, quick):
    store = train_with(tmp_path)
    record, _ = Record.load(newest_model(store.folder))
    record.final = None
    untrained = PartyModel(record, Party(data=DATA), store)
    for phase in ("train", "test"):
        with pytest.raises(RefusedError, match="untrained"):
            untrained.embed(phase, ["1", "2"], torch.zeros(2, *record.shape))


class Blur(PartyHook):
    def on_release(self, embeddings, context):
        return embeddings + 0.01 * torch.randn(embeddings.shape, generator=context.generator)


def test_no_bits_are_claimed_once_real_numbers_have_left(tmp_path, quick):
    store = train_with(tmp_path, levels=4)
    assert bits_revealed(store) == (1, 2)
    train_with(tmp_path, "real", levels="off")
    assert bits_revealed(store) is None
    assert bits_revealed(train_with(tmp_path / "hook", levels=4, hooks=[Blur])) is None


class Blank(PartyHook):
    def on_inputs(self, inputs, context):
        return torch.zeros_like(inputs)


class OptOut(PartyHook):
    def on_release(self, embeddings, context):
        stays = torch.tensor([int(id_) % 2 == 0 for id_ in context.ids])
        return embeddings.where(stays[:, None], torch.nan)


def test_reason_codes_pass_through_the_hooks(tmp_path, quick):
    total = DATA["x0"] + DATA["x1"] + DATA["x2"]
    labels = KEYS["labels"].assign(y=total > total.median())
    train(**KEYS | {"labels": labels}, out=tmp_path, scorecard=True, seed=0)

    def codes(*hooks):
        party = Party(data=DATA, reason_codes={f"x{i}": f"R{i}" for i in range(4)}, hooks=hooks)
        sent = []
        release = ReasonCodes.release
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ReasonCodes, "release", lambda *a: sent.append(release(*a)) or sent[-1])
            predict(tmp_path, {"a": party}, rows=KEYS["labels"], explain=True)
        return [bytes(row.tolist()).strip(b"\0") for row in sent[0]]

    plain, opted = codes(), codes(OptOut)
    assert len(set(plain[1::2])) > 1
    assert (opted[::2], set(opted[1::2])) == (plain[::2], {b""})
    assert len(set(codes(Blank))) == 1
