"""``flwr-vfl forget``."""

import itertools
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from flwr_vfl import Predictor, predict, train
from flwr_vfl.clients.model import Record
from flwr_vfl.clients.store import Store
from flwr_vfl.data.writing import csv_bytes
from flwr_vfl.errors import InputError
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.store import storage
from flwr_vfl.store.row_tags import save_tags, tags_of
from flwr_vfl.upkeep.forgetting import forget
from flwr_vfl.upkeep.id_files import read_ids
from flwr_vfl.upkeep.stores import Stores
from flwr_vfl.upkeep.texts import drop_lines
from tests.compatibility.cases import predict_case
from tests.upkeep.jobs import KEYS, SETTINGS, files, interrupted, train_with

POSITIONS = list(range(3, 120, 9))
GONE = [f"person-{position:05d}" for position in POSITIONS]
MODEL = "server/models/churn 2031"


@pytest.fixture(autouse=True)
def ids_file(tmp_path):
    (tmp_path / "ids.csv").write_text("\n".join(["id", *GONE]))


@pytest.fixture
def used(out):
    """A simulation with all that predictions, a defence and a party's mistakes leave in it."""
    frame = predict(out, KEYS["parties"], matching="private")
    for path in ("server/predictions/churn 2031/march.csv", "scores.csv"):
        storage.write_bytes(out / path, csv_bytes(frame), private=False)
    suspects = frame[["id"]].assign(party="a")
    storage.write_bytes(out / MODEL / "suspects.csv", csv_bytes(suspects))
    shutil.copy(out / MODEL / "suspects.csv", out / MODEL / ".suspects.csv.0badf00d")
    store = Store(out / "parties/a")
    store.log("refusal", request="Match", code="BAD_DATA", detail=f"duplicate id '{GONE[0]}'.")
    store.save_match("ab" * 16, {}, torch.tensor(POSITIONS))
    store.count_today("a digest", 5, 10)
    (out / "report.html").write_text("This report shows private rows.")
    return out


def sample_of(folder):
    return Embedded.load_sample(folder, torch.device("cpu"))


def holders(folder, needles):
    return sorted(name for name, data in files(folder).items() if any(n in data for n in needles))


@pytest.mark.slow
def test_no_file_holds_the_ids_or_their_rows_and_nothing_else_changes(cli, used, trained):
    expected = predict(shutil.copytree(trained, used.with_name("copy")), KEYS["parties"])
    sample = sample_of(used / MODEL)
    gone = torch.isin(sample.rows, torch.tensor(POSITIONS))
    needles = [text.encode() for text in GONE]
    needles += [row.numpy().tobytes() for block in sample.blocks.values() for row in block[gone]]
    for side in ("server", "parties/a", "parties/b"):
        needles += [tag.numpy().tobytes() for tag in tags_of(GONE, Store(used / side).secret)]
    assert len(holders(used, needles)) == 9
    (weights,) = used.glob("parties/b/models/*/model.safetensors")
    then = weights.stat()

    ran = cli("forget out --ids ids.csv")
    assert (ran.status, ran.rows[0]) == (0, "Found 13 of the 13 id(s).")
    assert "trained weights" in ran.out.partition("Not removed")[2]
    assert holders(used, needles) == []
    assert not [*used.rglob("tables/*"), *used.rglob("matches/*"), *used.glob("report.html")]
    assert torch.equal(sample_of(used / MODEL).blocks["a"], sample.blocks["a"][~gone])
    for path in (used / MODEL).glob("*.safetensors"):
        rows = load_file(path).get("rows", torch.zeros(0))
        assert not set(rows.tolist()) & set(POSITIONS), path
    took_part = KEYS["parties"]["b"]["id"][Record.load(weights.parent)[1]["rows"].numpy()]
    assert set(KEYS["labels"]["id"]) - set(took_part) == set(GONE)
    assert (weights.stat().st_mtime_ns, weights.stat().st_mode) == (then.st_mtime_ns, then.st_mode)
    others = expected[~expected["id"].isin(GONE)]
    for name in ("scores.csv", "server/predictions/churn 2031/march.csv"):
        assert pd.read_csv(used / name)["id"].tolist() == others["id"].tolist()
    store = Store(used / "parties/a")
    assert store.read_log("refusal")[0]["detail"] == f"duplicate id '{'*' * 12}'."
    assert (store.count_today("another", 1, 10), holders(used, [b"a digest"])) == (6, [])

    assert predict(used, KEYS["parties"]).equals(expected)
    assert "Found 0 of the 13" in cli("forget out --ids ids.csv").out


@pytest.mark.slow
def test_after_a_kill_at_any_write_a_second_run_completes_it(used, tmp_path, monkeypatch):
    def run(folder):
        forget(Stores.at(folder), tmp_path / "ids.csv")
        return {name: data for name, data in files(folder).items() if ".erased" not in name}

    monkeypatch.setattr(os, "fsync", lambda handle: None)
    whole = run(shutil.copytree(used, tmp_path / "whole"))
    for last in itertools.count():
        copy, steps = shutil.copytree(used, tmp_path / str(last)), itertools.count()

        def dying(step, steps=steps, last=last):
            def take(*arguments):
                if next(steps) == last:
                    raise KeyboardInterrupt
                return step(*arguments)

            return take

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying(Path.replace))
            patch.setattr(shutil, "rmtree", dying(shutil.rmtree))
            try:
                run(copy)
                break
            except KeyboardInterrupt:
                pass
        assert run(copy) == whole
    assert last > 12


def test_a_running_predictor_drops_its_cache(cli, out):
    store = Store(out / "parties/a")
    predictor = Predictor(out, KEYS["parties"], cache_seconds=3600, matching="private")
    expected, size = predictor.predict(GONE), store.log_size
    predictor.predict(GONE)
    assert store.log_size == size
    assert cli("forget out/server --ids ids.csv").status == 0
    assert predictor.predict(GONE).equals(expected)
    assert store.read_log("release", size)


@pytest.mark.slow
def test_a_running_training_refuses_it_and_a_deployed_party_goes_on(cli, tmp_path, quick):
    def meddle():
        before = files(tmp_path / "out")
        for side in ("out", "out/server"):
            assert "A training is writing" in cli(f"forget {side} --ids ids.csv").err
        assert files(tmp_path / "out") == before
        assert holders(party, [GONE[0].encode()])
        assert "may be running" in cli("forget site/parties/a --ids ids.csv").out
        assert not holders(party, [GONE[0].encode()])

    party = tmp_path / "site/parties/a"
    metrics = train_with(tmp_path / "out", meddle, tmp_path / "site")
    assert metrics["history"] == train_with(tmp_path / "quiet", lambda: None)["history"]
    assert "13 row(s) took part" in cli("forget site/parties/a --ids ids.csv").out


def test_a_matching_that_awaits_its_request_stays(cli, out):
    store = Store(out / "parties/a")
    store.save_match("ab" * 16, {}, torch.arange(3))
    store.log("match", purpose="predict", dataset="train", ids_asked=3)
    assert "just matched" in cli("forget out/parties/a --ids ids.csv").out
    assert len(store.load_match("ab" * 16)[1]) == 3


def test_a_stopped_training_goes_only_if_it_has_these_ids(cli, tmp_path, quick):
    interrupted(out := tmp_path / "out")
    (tmp_path / "other.txt").write_text("somebody else\n")
    assert "Found 0 of the 1" in cli("forget out --ids other.txt").out
    assert (out / MODEL / "checkpoint.safetensors").exists()
    assert "an unfinished training" in cli("forget out --ids ids.csv").out
    assert not list(out.glob("**/models/*/*"))


def test_ids_are_compared_as_in_training(cli, tmp_path, quick):
    labels, party = (frame.assign(region="EU") for frame in (KEYS["labels"], KEYS["parties"]["a"]))
    keys = KEYS | {"labels": labels, "parties": {"a": party}}
    train(**keys, **SETTINGS, out=tmp_path / "out", id=["region", "id"], normalize_ids=True)
    (tmp_path / "ids.csv").write_text("id;region;why\nPERSON-00003;eu;asked\nperson-3;eu;asked\n")
    assert "Found 1 of the 2" in cli("forget out --ids ids.csv").out
    assert set(range(120)) - set(sample_of(tmp_path / "out" / MODEL).rows.tolist()) == {3}


@pytest.mark.slow
def test_a_scorecard_forgets_and_predicts_as_before(cli, tmp_path):
    train(**KEYS, out=(out := tmp_path / "out"), scorecard=True, party={"levels": 4}, seed=0)
    expected = predict(out, KEYS["parties"], matching="private", certify=True, explain=True)
    ran = cli("forget out --ids ids.csv")
    assert (ran.status, "no part of a store" in ran.out) == (0, False)
    assert not set(sample_of(out / "server/models/default").rows.tolist()) & set(POSITIONS)
    assert predict(out, KEYS["parties"], certify=True, explain=True).equals(expected)


def test_a_damaged_file_is_named_and_the_rest_is_cleaned(cli, used):
    (used / MODEL / "embeddings.safetensors").write_text("damaged")
    ran = cli("forget out --ids ids.csv")
    assert (ran.status, "embeddings.safetensors is damaged" in ran.err) == (2, True)
    assert not holders(used, [text.encode() for text in GONE])


@pytest.mark.parametrize("case", ["binary-own-features", "regression"])
def test_a_format_1_model_keeps_other_rows_only_given_its_labels(cli, stores, tmp_path, case):
    data = stores[1] / "data"
    labels = data / ("regression.csv" if case == "regression" else "own.csv")
    ids = sorted(pd.read_csv(labels, dtype=str)["id"])
    (tmp_path / "ids.csv").write_text(f"{ids[5]}\n{ids[9]}\n")
    told, blind = (shutil.copytree(stores[1] / case, tmp_path / name) for name in ("told", "blind"))
    expected, rows = predict_case(case, data, told), sample_of(told / "server/models/default").rows
    before, wrong = files(told), pd.read_csv(labels, dtype=str)
    wrong.assign(id=wrong["id"][::-1].to_numpy()).to_csv(tmp_path / "wrong.csv", index=False)
    assert cli("forget told --ids ids.csv --labels wrong.csv").status == 2
    assert files(told) == before

    assert cli(f"forget told --ids ids.csv --labels {labels}").status == 0
    left = sample_of(told / "server/models/default").rows
    assert set(rows.tolist()) - set(left.tolist()) == {5, 9}
    assert "cannot tell whose they are" in cli("forget blind --ids ids.csv").out
    assert not list(blind.rglob("embeddings.safetensors"))
    assert (blind / "server/models/default/reference.safetensors").exists()
    for folder in (told, blind):
        assert not len(Record.load(next(folder.glob("parties/a/models/*")))[1]["rows"])
        assert predict_case(case, data, folder).equals(expected)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"007\n008\n007\n", ["007", "008"]),
        (b"\xef\xbb\xbfID\r\n 007 \r\n\r\n", ["007"]),
        (b'id\n"a,b"\n\'=1+1\nNA\n', ["a,b", "=1+1", "NA"]),
        (b"why,id\nasked,007\n", ["007"]),
        ("id\n007\né\n".encode("utf-16"), ["007", "é"]),
        (b"", "has no ids"),
        (b"id\n", "has no ids"),
        (b"name,why\nx,y\n", "no id column"),
        (None, "no such file"),
    ],
)
def test_the_forms_of_a_file_of_ids(tmp_path, content, expected):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_ids(tmp_path / "file", ["id"])
    else:
        assert read_ids(tmp_path / "file", ["id"]) == expected


def test_other_rows_of_a_csv_stay_byte_for_byte(tmp_path):
    frame = pd.DataFrame({"id": ["=7", "a\nb", "7", "id", "x;y"], "prediction": "7"})
    (path := tmp_path / "scores.csv").write_bytes(csv_bytes(frame))
    assert drop_lines(path, {"=7", "a\nb", "id"}.__contains__) == 3
    assert path.read_bytes() == csv_bytes(frame.iloc[[2, 4]])


@pytest.mark.parametrize(
    ("stored", "given", "difference"),
    [
        ("00042", "42", "leading zeros"),
        ("42", "0042", "leading zeros"),
        ("AB-7", "ab-7", "letter case"),
        ("McDonald", "MCDONALD", "letter case"),
        ("007FE", "7fe", "letter case and leading zeros"),
    ],
)
def test_an_id_in_another_spelling_is_refused_and_nothing_changes(
    cli, out, stored, given, difference
):
    ids = [stored, *KEYS["labels"]["id"][1:]]
    save_tags(out / MODEL / "tags.safetensors", ids, Store(out / "server").secret)
    Path("ids.csv").write_text(f"{GONE[0]}\n{given}\nstranger")
    before = files(out)
    ran = cli("forget out --ids ids.csv")
    assert (ran.status, f"'{given}' but for {difference}." in ran.err) == (2, True), ran.err
    assert files(out) == before
    assert cli("forget out --ids ids.csv --exact").rows[0] == "Found 1 of the 3 id(s)."


def test_an_id_that_was_only_scored_is_refused_in_another_spelling_too(cli, out):
    storage.write_bytes(out / "server/predictions/m/may.csv", b"id,prediction,x\n0099,1,1\n")
    Path("ids.csv").write_text("99")
    assert "leading zeros" in cli("forget out --ids ids.csv").err
