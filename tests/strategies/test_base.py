"""With ``base``, a partner joins or leaves and the others are not trained again."""

import shutil

import pandas as pd
import pytest
import torch

from flwr_vfl import VflError, predict, predict_on_grid, train
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.model import ServerModel
from flwr_vfl.protocol import envelope
from flwr_vfl.simulation.job import strategy_of
from flwr_vfl.upkeep.deleting import delete_model
from flwr_vfl.upkeep.stores import Stores
from tests.federations import grid_of, make_job, record, tables

KEYS = tables(900)
for name in "ab":
    KEYS["parties"][name] = KEYS["parties"][name].assign(
        x0=lambda f: f["x0"].sample(frac=1, random_state=0).to_numpy()
    )[["id", "x0", "x1"]]
FEWER = KEYS["labels"][:800]


def only(*names):
    return {name: KEYS["parties"][name] for name in names}


def spent(out, party):
    """Return a party's models and ledgers."""
    store = out / "parties" / party
    files = [*store.glob("models/*/model.safetensors"), *store.glob("released*")]
    return {path.relative_to(store): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    out = tmp_path_factory.mktemp("first")
    return out, train(labels=FEWER, target="y", parties=only("a", "b"), out=out, seed=0)


def test_a_partner_joins_and_another_leaves_at_no_cost_to_the_rest(first, tmp_path):
    (old, before), joined, left = first, tmp_path / "joined", tmp_path / "left"
    metrics = train(**KEYS, out=joined, base=old, seed=1)
    assert metrics["test"]["auc"] > before["test"]["auc"] + 0.01
    assert metrics["privacy"]["parties"]["a"] == before["privacy"]["parties"]["a"]
    assert metrics["privacy"]["parties"]["c"]["trainings"] == 1
    metrics = train(**KEYS | {"parties": only("a", "c")}, out=left, base=joined)
    assert sorted(metrics["parties"]) == ["a", "c"]
    models = [ServerModel.load(out / "server/models/default") for out in (old, left)]
    assert torch.equal(*(model.levels.values["a"] for model in models))
    assert spent(left, "a") == spent(old, "a")
    assert spent(left, "c") == spent(joined, "c")
    shutil.rmtree(joined)
    scored = predict(left, only("a", "c"), certify=True)
    assert (scored["prediction"].astype(int) == KEYS["labels"]["y"]).mean() > 0.9
    assert (scored["low"] <= scored["probability"] + 1e-6).all()
    delete_model(Stores.at(left), "default")
    assert not [*left.glob("parties/*/models/*")]


def test_in_one_store_a_kept_party_gets_only_lookups_and_outlives_its_model(first, tmp_path):
    out = shutil.copytree(first[0], tmp_path / "out")
    job = make_job(KEYS, out, model="second", base="default")
    crossed = record(grid := grid_of(job, resident=False))

    def stop(number, arrays):
        raise KeyboardInterrupt

    strategy = strategy_of(job)
    strategy.settings = strategy.settings.simulated(encrypts=False)
    with pytest.raises(KeyboardInterrupt):
        strategy.start(grid, evaluate_fn=stop)
    strategy.start(grid)
    to_a = [m.metadata.message_type for m in crossed[::2] if m.metadata.dst_node_id == 100]
    assert [kind for kind in to_a if kind != envelope.HELLO] == [envelope.LOOKUP]
    keys = {"store": out / "server", "rows": FEWER[["id"]][:20], "model": "second"}
    expected = predict_on_grid(grid, **keys)
    deployed = shutil.copytree(out / "server", tmp_path / "store")
    assert "'a' must keep its half" in " ".join(delete_model(Stores.at(deployed), "default").kept)
    delete_model(Stores.at(out), "default")
    with pytest.raises(VflError, match="'second' uses that half"):
        delete_model(Stores.at(out), "default")
    pd.testing.assert_frame_equal(predict_on_grid(grid, **keys), expected)


def test_after_a_clear_gradient_the_head_gets_out_of_fold_scores_or_none(
    tmp_path, monkeypatch, quick
):
    keys = {"labels": FEWER, "target": "y", "gradient_epsilon": "off", "seed": 0}
    monkeypatch.setattr("flwr_vfl.prediction.embedded._KEPT_ROWS", {0: 300, 1: 900, 2: 900})
    before = train(**keys, parties=only("a"), out=tmp_path / "old")
    after = train(**keys, parties=only("a", "c"), out=tmp_path / "new", base=tmp_path / "old")
    assert after["split"] == before["split"] | {"train": 300}
    samples = [
        Embedded.load_sample(f, torch.device("cpu"))
        for f in tmp_path.glob("*/server/models/default")
    ]
    assert torch.equal(*(sample.blocks["a"][sample.rows.argsort()] for sample in samples))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"test_share": 0.4}, "would now be held out"),
        ({"validation_share": 0.3}, "would now be held out"),
        ({"gradient_epsilon": 1}, "differs in gradient_epsilon"),
        ({"positive": "0"}, "differs in target"),
        ({"parties": only("c")}, "none of these parties"),
        ({"base": "nowhere"}, "no finished model"),
    ],
)
def test_a_base_that_does_not_fit_is_refused_and_leaves_nothing(first, tmp_path, changes, message):
    with pytest.raises(VflError, match=message):
        train(**KEYS | {"base": first[0]} | changes, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
