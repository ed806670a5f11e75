"""Drift as its users meet it: in a prediction's warnings, a party's log and the endpoint."""

import shutil

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from flwr_vfl import Party, VflError, predict, train
from flwr_vfl.monitoring.references import load_references
from flwr_vfl.prediction.endpoint.api import Endpoint
from flwr_vfl.prediction.endpoint.following import Follower
from flwr_vfl.prediction.endpoint.settings import EndpointSettings
from flwr_vfl.simulation.parties import party_store
from flwr_vfl.simulation.prediction import SimulatedPredictor
from tests.federations import tables

KEYS = tables(2400, ("bank", "shop"))
KEYS["labels"]["age"] = KEYS["parties"]["shop"].pop("x3")
PARTIES, ROWS = KEYS["parties"], KEYS["labels"].drop(columns="y")[1200:]
MOVED = PARTIES | {"bank": PARTIES["bank"].assign(x1=lambda f: f["x1"] + f["x1"].std())}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    out = tmp_path_factory.mktemp("drift") / "out"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("flwr_vfl.learners.bottom._MIN_LOCAL_STEPS", 3)
        keys = KEYS | {"labels": KEYS["labels"][:1200], "matching": "plain"}
        train(**keys, out=out, seed=0, rounds=1, defense="none")
    return out


@pytest.fixture
def warned(caplog):
    return lambda: [text for text in caplog.messages if "drift" in text]


@pytest.mark.parametrize(
    ("parties", "rows", "expected"),
    [
        (PARTIES, ROWS, None),
        ({"bank": PARTIES["bank"]}, ROWS[["id"]], None),
        (MOVED, ROWS[:150], None),
        (MOVED, ROWS, "the scores of 'bank'"),
        (PARTIES | {"shop": PARTIES["shop"][:2100]}, ROWS, "'shop' lacks: 25.0%, against 0.0%"),
        (PARTIES, ROWS.assign(age=ROWS["age"] + ROWS["age"].std()), "own 'age'"),
    ],
)
def test_a_prediction_names_what_has_drifted(out, warned, parties, rows, expected):
    predict(out, parties, rows=rows)
    assert [expected in text for text in warned()] == ([True] if expected else [])


@pytest.mark.parametrize("matching", ["plain", "private"])
def test_only_a_partys_own_log_has_its_columns(out, tmp_path, caplog, matching):
    out = shutil.copytree(out, tmp_path / "out", ignore=shutil.ignore_patterns("party.log"))
    predict(out, MOVED, rows=ROWS[:300], matching=matching)
    (entry,) = party_store(out, "bank").read_log("drift")
    assert list(entry["psi"]) == ["x1"]
    assert not party_store(out, "shop").read_log("drift")
    assert "x1" not in caplog.text


@pytest.mark.parametrize("matching", ["plain", "private"])
@pytest.mark.parametrize("cells", [lambda f: 1000 * f["x1"], lambda f: "about " + f["id"]])
def test_a_column_in_another_unit_or_unreadable_stops_the_party(out, tmp_path, matching, cells):
    out = shutil.copytree(out, tmp_path / "out")
    changed = PARTIES | {"bank": PARTIES["bank"].assign(x1=cells)}
    with pytest.raises(VflError, match="column 'x1'"):
        predict(out, changed, rows=ROWS[:50], matching=matching)
    assert len(predict(out, PARTIES, rows=ROWS[:50], matching=matching)) == 50


def test_the_label_holders_own_column_in_another_unit_is_refused(out):
    with pytest.raises(VflError, match="column 'age'"):
        predict(out, PARTIES, rows=ROWS[:50].assign(age=1000 * ROWS["age"]))


def test_each_side_can_map_a_renamed_column(out):
    bank, rows = PARTIES["bank"].rename(columns={"x1": "Debt"}), ROWS.rename(columns={"age": "t"})
    with pytest.raises(VflError, match="rename = "):
        predict(out, PARTIES | {"bank": bank}, rows=ROWS)
    mapped = PARTIES | {"bank": Party(data=bank, rename={"debt": "x1"})}
    scored = predict(out, mapped, rows=rows, rename={"t": "age"})
    assert scored.equals(predict(out, PARTIES, rows=ROWS))


def test_a_model_without_references_uses_its_sample_and_a_damaged_one_stops_nothing(
    out, tmp_path, warned, caplog
):
    out = shutil.copytree(out, tmp_path / "out")
    for path in out.rglob("reference.safetensors"):
        path.unlink()
    expected = predict(out, MOVED, rows=ROWS)
    assert len(warned()) == 1
    (out / "server/models/default/reference.safetensors").write_text("damaged")
    assert predict(out, MOVED, rows=ROWS).equals(expected)
    assert "reference.safetensors is damaged" in caplog.text


def test_the_endpoint_adds_small_requests_up_and_warns_once(out, warned):
    endpoint = Endpoint(
        Follower(lambda: SimulatedPredictor(out, MOVED, {})), EndpointSettings(), "token"
    )
    client = TestClient(endpoint.app, headers={"Authorization": "Bearer token"})

    def alarms():
        families = text_string_to_metric_families(client.get("/metrics").text)
        samples = [s for f in families for s in f.samples if s.name == "flwr_vfl_drift"]
        return {(s.labels["party"], s.labels["kind"]): s.value for s in samples}

    for start in range(0, 600, 100):
        assert bool(alarms()) == (start >= 200)
        rows = ROWS[start : start + 100].to_dict("records")
        assert client.post("/v1/predict", json={"rows": rows}).status_code == 200
    assert [key for key, value in alarms().items() if value] == [("bank", "scores")]
    assert alarms()["label-holder", "column"] == 0
    assert ["'bank'" in text for text in warned()] == [True]


def test_a_scorecard_is_compared_with_rows_that_were_scored_as_new_ones_are(tmp_path, warned):
    labels, shares = KEYS["labels"][:1600], {"validation_share": 0.7, "test_share": 0.05}
    metrics = train(**KEYS | shares | {"labels": labels}, out=tmp_path, seed=0, scorecard=True)
    reference = load_references(tmp_path / "server/models/default/reference.safetensors")["bank"]
    assert reference.histograms.counts[0].sum() == 1600 - metrics["split"]["train"]
    predict(tmp_path, PARTIES, rows=ROWS[400:])
    assert not warned()
    far = PARTIES["bank"].assign(x1=lambda frame: frame["x1"] + 9, x0=lambda frame: frame["x0"] + 9)
    predict(tmp_path, PARTIES | {"bank": far}, rows=ROWS[400:])
    assert ["the scores of 'bank'" in text for text in warned()] == [True]


@pytest.mark.parametrize("seed", [1, 7])
def test_a_small_scorecard_does_not_warn_of_an_unchanged_population(tmp_path, warned, seed):
    rng = np.random.default_rng(seed)
    bank = pd.DataFrame({"id": range(6000), "u": rng.normal(size=6000), "v": rng.random(6000)})
    labels = bank[["id"]].assign(y=rng.logistic(size=6000) < 0.4 * bank["u"] - 1)[:2000]
    keys = {"scorecard": True, "seed": seed}
    train(labels=labels, target="y", parties={"bank": bank}, out=tmp_path, **keys)
    predict(tmp_path, {"bank": bank[2000:]})
    assert not warned()
    predict(tmp_path, {"bank": bank[2000:].assign(u=bank["u"] + 1)})
    assert warned()


def test_new_rows_may_resemble_the_weighted_rows_or_the_plain_ones(tmp_path, warned):
    rng = np.random.default_rng(0)
    x, own = rng.normal(size=(2, 30_000))
    y = rng.logistic(size=30_000) < 1.5 * (x + own) - 5
    bank = pd.DataFrame({"id": range(30_000), "x": x})
    rows = bank[["id"]].assign(own=own)
    kept = y | (rng.random(30_000) < 0.05)
    labels = rows.assign(y=y, w=np.where(y, 1, 20))[kept]
    keys = {"weight": "w", "scorecard": True, "seed": 0}
    train(labels=labels, target="y", parties={"bank": bank}, out=tmp_path, **keys)
    for batch in (rows[-3000:], rows[kept]):
        predict(tmp_path, {"bank": bank}, rows=batch)
    assert not warned()
    predict(tmp_path, {"bank": bank.assign(x=x - 1)}, rows=rows[-3000:].assign(own=own[-3000:] - 1))
    assert len(warned()) == 2
