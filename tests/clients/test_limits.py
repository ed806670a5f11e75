"""Release limits, against a label holder that sends whatever requests it likes."""

import pytest
import torch

from flwr_vfl import Party, predict, train
from flwr_vfl.audit.privacy.transcript import eavesdrop
from flwr_vfl.clients.model import PartyModel, Record
from flwr_vfl.clients.settings import PRESETS, PartySettings
from flwr_vfl.errors import InputError, PartyError
from flwr_vfl.privacy.decorrelation import distance_correlation
from flwr_vfl.protocol.matching import prove_ids, query_fields, read_handles
from flwr_vfl.protocol.messages import Match, Start
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.schedules.batch import BatchStart, BatchStep
from flwr_vfl.schedules.epoch import EpochStep
from flwr_vfl.simulation.job import strategy_of
from flwr_vfl.simulation.parties import party_node, party_store
from tests.federations import grid_of, make_job, tables

pytestmark = pytest.mark.usefixtures("quick")

ROWS = 300
EPOCH = {"schedule": "epoch"}
NOISY = {"width": 4, "clip": 1.0, "noise": 0.5, "max_versions": 4}


class Asker:
    """Talks to a party that is a new process for every request."""

    def __init__(self, out, model="0" * 16, **limits):
        keys = tables(ROWS, parties="a")
        self.job = make_job(keys | EPOCH, out, party=limits)
        self.ids = keys["labels"]["id"].tolist()
        self.model, self.number = model, 0

    def ask(self, kind, **fields):
        self.number += 1
        header = {"party": "a", "model": self.model, "manifest": "1" * 16, "attempt": 0}
        request = kind(**header, number=self.number, **fields)
        return party_node(self.job, "a").answer(request)[0].embeddings

    def start(self, batch=None):
        query = query_fields(self.ids, "plain", b"")
        match = Match(token=self.model, dataset="train", **query)
        reply, _ = party_node(self.job, "a").answer(match)
        return self.ask(
            Start if batch is None else BatchStart,
            name="model",
            schedule="epoch" if batch is None else "batch",
            encoding="lossless",
            handles=read_handles(reply, ROWS, "plain", b"").int(),
            proof=prove_ids(self.model, self.ids),
            train_rows=ROWS,
            validation_rows=0,
            **({} if batch is None else {"batch": batch}),
        )

    def step(self, version, seed, size=1.0):
        gradient = size * torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(seed))
        return self.ask(EpochStep, schedule="epoch", version=version, gradient=gradient, keep=(0,))


def test_what_leaves_is_narrow_clipped_and_noisy(tmp_path):
    clipped = Asker(tmp_path / "clipped", width=4, clip=0.05).start()
    noisy = Asker(tmp_path / "noisy", **NOISY | {"clip": 0.05}).start()
    assert clipped.shape == (ROWS, 4)
    assert float(clipped.norm(dim=1).max()) == pytest.approx(0.05)
    assert float((noisy - clipped).std()) == pytest.approx(0.5, rel=0.1)


def test_asking_again_gains_nothing_and_costs_nothing(tmp_path):
    asker = Asker(tmp_path, **NOISY | {"max_versions": 2})
    first, second = asker.start(), asker.step(0, seed=1)
    assert torch.equal(asker.step(0, seed=1), second)
    assert torch.equal(asker.step(0, seed=1, size=0), first)
    assert torch.equal(Asker(tmp_path, "2" * 16, **NOISY | {"max_versions": 2}).start(), first)


def test_versions_are_counted_across_rollbacks_and_models(tmp_path):
    asker = Asker(tmp_path, **NOISY, optimizer="sgd", learning_rate=1e-4)
    releases = [asker.start(), *(asker.step(0, seed) for seed in range(3))]
    # The weights hardly moved, so without the cap these would average to the bare embeddings.
    assert float((releases[1] - releases[2]).std()) == pytest.approx(0.5 * 2**0.5, rel=0.1)
    other = Asker(tmp_path, "2" * 16, **NOISY, optimizer="sgd", learning_rate=1e-4)
    other.start()
    for who in (asker, other):
        with pytest.raises(RefusedError, match="max_versions is 4") as refusal:
            who.step(0, seed=9)
        assert refusal.value.refusal == Refusal.RELEASE_LIMIT


def test_every_batch_is_a_version(tmp_path):
    asker, batch = Asker(tmp_path, **NOISY), torch.arange(10, dtype=torch.int32)
    asker.start(batch)
    step = {"gradient": torch.zeros(10, 4), "batch": batch, "ends_epoch": False}
    for version in range(3):
        asker.ask(BatchStep, schedule="batch", version=version, **step)
    with pytest.raises(RefusedError, match="max_versions"):
        asker.ask(BatchStep, schedule="batch", version=3, **step)


def test_two_noise_levels_share_no_draws(tmp_path):
    bare = Asker(tmp_path / "bare", width=4, clip=1.0).start()
    low = Asker(tmp_path / "noisy", **NOISY).start() - bare
    high = Asker(tmp_path / "noisy", "2" * 16, **NOISY | {"noise": 1.0}).start() - bare
    assert abs(float(torch.stack([low.flatten(), high.flatten()]).corrcoef()[0, 1])) < 0.15


def test_overflowing_weights_release_nothing_beyond_the_bound(tmp_path):
    asker = Asker(tmp_path, width=4, clip=1.0, optimizer="sgd", learning_rate=1e30)
    asker.start()
    assert (asker.step(0, seed=0).norm(dim=1) <= 1.001).all()


@pytest.mark.slow
def test_the_penalty_lowers_the_distance_correlation(tmp_path):
    keys, correlations = tables(parties="a"), []
    for weight in (0, 30):
        job = make_job(
            keys | EPOCH, tmp_path / str(weight), defense="none", early_stopping=0, rounds=6
        )
        job.parties["a"] = job.parties["a"].model_copy(update={"decorrelation": weight})
        transcripts = eavesdrop(grid := grid_of(job))
        strategy_of(job).start(grid, num_rounds=6)
        _, stored = Record.load(next((job.out / "parties/a/models").iterdir()))
        rows = torch.tensor(keys["parties"]["a"].drop(columns="id").to_numpy())[stored["rows"]]
        correlations.append(float(distance_correlation(rows, transcripts["a"].released[-1][1])))
    assert correlations[1] < correlations[0] - 0.05


def test_a_preset_is_a_default_for_each_key():
    party = PartySettings.parse({"privacy": "strict", "max-versions": 7}, "the test")
    assert (party.noise, party.max_versions) == (PRESETS["strict"]["noise"], 7)


@pytest.mark.parametrize("missing", ["clip", "max_versions"])
def test_noise_without_its_guards_is_refused(missing):
    with pytest.raises(InputError, match="average the noise away"):
        PartySettings.parse({k: v for k, v in NOISY.items() if k != missing}, "the test")


def test_a_training_beyond_the_cap_names_it(tmp_path):
    with pytest.raises(PartyError, match="max_versions is 4"):
        train(**EPOCH, **tables(parties="a"), out=tmp_path, party=NOISY, rounds=5, early_stopping=0)


def test_predictions_repeat_and_spend_no_version(tmp_path):
    keys = tables(parties="a")
    train(**EPOCH, **keys, out=tmp_path, party=NOISY, rounds=3, early_stopping=0, defense="none")
    whole = predict(tmp_path, keys["parties"]).set_index("id")["probability"]
    part = predict(tmp_path, {"a": keys["parties"]["a"][::-7]}).set_index("id")["probability"]
    assert part.to_numpy() == pytest.approx(whole[part.index].to_numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("limits", "cause"),
    [({"privacy": "strict"}, "clip"), ({"clip": 1.0}, "clip"), ({"width": 4}, "'width' allows 4")],
)
def test_an_old_model_is_no_way_round_a_new_limit(tmp_path, limits, cause):
    keys = tables(parties="a")
    train(**EPOCH, **keys, out=tmp_path, rounds=1, defense="none")
    with pytest.raises(PartyError, match=cause):
        predict(tmp_path, {"a": Party(data=keys["parties"]["a"], **limits)})


def test_a_model_keeps_its_noise_when_the_setting_is_dropped(tmp_path):
    train(**EPOCH, **tables(parties="a"), out=tmp_path, party=NOISY, rounds=1, defense="none")
    record, _ = Record.load(next((tmp_path / "parties/a/models").iterdir()))
    settings = PartyModel(record, PartySettings(), party_store(tmp_path, "a")).settings
    assert {key: getattr(settings, key) for key in NOISY} == NOISY
