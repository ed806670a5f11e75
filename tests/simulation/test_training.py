import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

from flwr_vfl import Hook, VerticalStrategy, VflError, predict, train
from tests.federations import party_weights, tables

pytestmark = pytest.mark.usefixtures("quick")
BRIEF = {"rounds": 1, "defense": "none"}


@pytest.mark.slow
def test_the_seed_decides_the_model_and_stays_out_of_the_servers_folder(tmp_path):
    weights = []
    for number, seed in enumerate([987654321, 987654321, None, None]):
        train(**tables(60, "a"), **BRIEF, out=tmp_path / str(number), seed=seed)
        weights.append(
            torch.cat([w.flatten() for w in party_weights(tmp_path / str(number), "a").values()])
        )
    assert [weights[i].equal(weights[i + 1]) for i in range(3)] == [True, False, False]
    files = [path for path in (tmp_path / "0").rglob("*") if path.is_file()]
    assert [path.name for path in files if b"987654321" in path.read_bytes()] == ["job.json"]


@pytest.mark.slow
def test_arrays_tensors_and_datasets_train_like_frames(tmp_path):
    keys = tables(100)
    a, b, c = (frame.iloc[:, 1:].to_numpy() for frame in keys["parties"].values())
    parties = {"a": a, "b": torch.tensor(b), "c": TensorDataset(torch.tensor(c))}
    labels = keys["labels"]["y"].to_numpy()
    metrics = train(labels=labels, target="y", parties=parties, out=tmp_path, seed=0, rounds=2)
    assert metrics == {
        key: json.loads((tmp_path / "metrics.json").read_text())[key] for key in metrics
    }
    scored = predict(tmp_path, parties)
    assert scored["id"].tolist() == [str(row) for row in range(100)]
    assert (scored["prediction"].astype(int) == labels).mean() > 0.9


@pytest.mark.slow
def test_parties_that_each_hold_a_third_of_the_rows(tmp_path):
    keys = tables(600)
    for seed, (name, frame) in enumerate(keys["parties"].items()):
        keys["parties"][name] = frame.sample(200, random_state=seed)
    metrics = train(**keys, out=tmp_path, seed=0, rounds=2)
    assert metrics["rows"] == pd.concat(keys["parties"].values())["id"].nunique()
    assert metrics["rows_held_by_nobody"] == 600 - metrics["rows"]
    assert {"a", "b", "c", "ab"} <= {"".join(group["present"]) for group in metrics["by_presence"]}
    assert sum(group["rows"] for group in metrics["by_presence"]) == metrics["split"]["test"]
    assert metrics["test"]["auc"] > 0.8


@pytest.mark.parametrize("large", ["labels", "party"])
@pytest.mark.slow
def test_a_hundred_rows_against_a_hundred_thousand(tmp_path, large):
    keys = tables(100_000, "a")
    if large == "labels":
        keys["parties"]["a"] = keys["parties"]["a"][::1000]
    else:
        keys["labels"] = keys["labels"][::1000]
    metrics = train(**keys, **BRIEF, out=tmp_path, seed=0)
    party = metrics["parties"]["a"]
    assert (metrics["rows"], party["matched"]) == (100, 100)
    assert party["dropped"] + metrics["rows_held_by_nobody"] == 99_900
    assert any("Few rows match" in note for note in metrics["notes"]) == (large == "labels")


@pytest.mark.slow
def test_thirty_two_parties(tmp_path):
    keys = tables(100, [f"p{number}" for number in range(32)])
    metrics = train(**keys, out=tmp_path, seed=0, rounds=1)
    assert [party["in_model"] for party in metrics["parties"].values()] == [True] * 32
    assert metrics["test"]["auc"] > 0.95


def test_ids_that_partly_differ_in_spelling_are_noted(tmp_path):
    keys = tables(60, "a")
    frame = keys["parties"]["a"]
    frame["id"] = np.where(frame.index < 20, frame.index.astype(str), frame["id"])
    notes = train(**keys, **BRIEF, out=tmp_path / "exact")["notes"]
    assert any(note.startswith("a: 20 more ids would match but for leading") for note in notes)
    assert train(**keys, **BRIEF, out=tmp_path / "loose", normalize_ids=True)["rows"] == 60


def test_an_unfinished_training_resumes_only_with_the_parties_it_began_with(tmp_path):
    stops = [KeyboardInterrupt()]

    class Stop(Hook):
        def fit(self, embeddings, context):
            if stops:
                raise stops.pop()

    keys = tables(60, "a") | BRIEF | {"out": tmp_path, "hooks": [Stop]}
    with pytest.raises(KeyboardInterrupt):
        train(**keys)
    with pytest.raises(VflError, match=r"the party 'a' has other settings \(width\)"):
        train(**keys, party={"width": 4})
    assert train(**keys)["rows"] == 60


def test_an_interruption_after_the_last_round_keeps_the_model(tmp_path, monkeypatch):
    start = VerticalStrategy.start

    def interrupted(*arguments, **settings):
        start(*arguments, **settings)
        raise KeyboardInterrupt

    monkeypatch.setattr(VerticalStrategy, "start", interrupted)
    keys = tables(60, "a")
    with pytest.raises(KeyboardInterrupt):
        train(**keys, **BRIEF, out=tmp_path / "out")
    assert len(predict(tmp_path / "out", keys["parties"])) == 60


def test_a_stricter_preset_at_prediction_is_not_ignored(tmp_path):
    keys = tables(60, "a")
    train(**keys, **BRIEF, out=tmp_path, party={"privacy": "moderate"}, schedule="epoch")
    with pytest.raises(VflError, match="width"):
        predict(tmp_path, {"a": {"data": keys["parties"]["a"], "privacy": "strict"}})
