"""A prediction goes on without a failed party only where the others can stand in for it."""

import shutil

import numpy as np
import pandas as pd
import pytest

from flwr_vfl import Predictor, VflError, predict, train
from flwr_vfl.prediction.model import ServerModel
from flwr_vfl.prediction.stand_ins import StandIns

ROWS = 3000


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A rare class. Two parties have the same signal, one has noise, and one knows a few rows."""
    rng, ids = np.random.default_rng(0), [f"{row:05d}" for row in range(ROWS)]
    signal, secret = rng.normal(size=ROWS), rng.normal(size=ROWS)
    label = signal + 0.3 * rng.normal(size=ROWS) > 1.3
    label[:300] = secret[:300] > 0
    columns = {"bank": signal, "copy": signal, "noise": rng.normal(size=ROWS), "rare": secret}
    parties = {name: pd.DataFrame({"id": ids, "x": x}) for name, x in columns.items()}
    parties["rare"] = parties["rare"][:300]
    out, labels = tmp_path_factory.mktemp("failures"), pd.DataFrame({"id": ids, "y": label})
    # With noisy sums, the head would lean on whichever of the two had the better luck.
    keys = {"validation_share": 0.3, "scorecard": True, "gradient_epsilon": "off", "seed": 0}
    train(labels=labels, target="y", parties=parties, out=out, **keys)
    return out, parties


def failing(job, *names, **settings):
    out, parties = job
    broken = {name: {"data": parties[name], "allow": "train"} for name in names}
    return Predictor(out, parties | broken | settings.pop("parties", {}), deadline=60, **settings)


def test_the_answer_without_a_party_that_adds_nothing_names_it_and_hardly_moves(job):
    ids = job[1]["bank"]["id"][300:600].tolist()
    found, whole = failing(job, "noise").predict(ids), predict(*job, rows=ids)
    assert found[["missing", "failed"]].eq(["noise|rare", "noise"]).all(axis=None)
    assert found["probability"].equals(predict(*job, rows=ids, without="noise")["probability"])
    assert (found["probability"] - whole["probability"]).abs().mean() < 0.02


@pytest.mark.parametrize(
    ("failed", "settings", "named"),
    [
        (["bank", "copy"], {}, "bank"),
        (["bank"], {"without": "copy"}, "bank"),
        (["bank", "copy"], {"optional": "bank"}, "copy"),
        (["rare"], {}, "rare"),
        (["noise"], {"continue_without": False}, "noise"),
    ],
)
def test_without_the_signal_a_call_stops_and_names_the_party(job, failed, settings, named):
    with pytest.raises(VflError, match=named) as caught:
        failing(job, *failed, **settings).predict(["00001"])
    assert caught.value.party == named


def test_a_row_is_empty_if_those_that_would_stand_in_lack_it(job, monkeypatch):
    monkeypatch.setattr("flwr_vfl.prediction.stand_ins._NEEDED", {"binary": 0.3})
    predictor = failing(job, "bank", parties={"copy": job[1]["copy"][:2000]})
    found = predictor.predict(["02500", "01000"], explain=True)
    assert found["probability"].isna().tolist() == [True, False]
    assert found.loc[0].dropna().index.tolist() == [
        "id",
        "missing",
        "suspects",
        "reasons",
        "failed",
    ]
    with pytest.raises(VflError, match="lack the rows"):
        predictor.predict(["02500"])


def test_without_its_validation_rows_a_model_needs_every_party(job, tmp_path):
    out = shutil.copytree(job[0], tmp_path / "out")
    (out / "server/models/default/embeddings.safetensors").unlink()
    with pytest.raises(VflError, match="validation rows are gone"):
        failing((out, job[1]), "noise").predict(["00001"])
    assert failing((out, job[1]), "noise", optional="noise").predict(["00001"])["failed"][0]


def test_the_other_parts_of_an_image_stand_in_for_any_one_but_not_for_three(digits_model):
    folder = digits_model / "server/models/default"
    stand_ins = StandIns(model := ServerModel.load(folder), folder)
    assert all(stand_ins.judge([party]).can_stand_in for party in model.manifest.parties)
    assert not stand_ins.judge(model.manifest.parties[1:]).can_stand_in
