import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flwr_vfl.data.writing import unescape
from tests.federations import tables, write


@pytest.mark.slow
def test_a_new_process_predicts_without_labels_a_party_or_some_rows(digits, digits_model, tmp_path):
    ids, images = digits["parties"]["ne"]
    np.savez(tmp_path / "new.npz", id=ids[100:], x=images[100:])
    parties = [digits_model.parent / "nw.npz", digits_model.parent / "sw.npz", "ne=new.npz"]
    command = [sys.executable, "-m", "flwr_vfl.cli", "predict", digits_model, "--out", "out.csv"]
    command += ["--certify", *(f"--party={party}" for party in parties)]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)

    assert "Missing: se on 1,797 rows, ne on 100 rows" in ran.stdout
    scored = pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False)
    first = ["id", "prediction", "probability", "missing", "suspects", "certified", "low", "high"]
    assert list(scored) == [*first, *(f"probability_{digit}" for digit in range(10)), "failed"]
    assert scored["id"].tolist() == ids.tolist()
    assert scored["missing"].tolist() == ["ne|se"] * 100 + ["se"] * 1697
    assert (scored["prediction"].astype(int) == digits["labels"]["digit"]).mean() > 0.85
    assert set(scored["certified"][:100]) == {"false"}
    assert set(scored["certified"]) == {"true", "false"}


@pytest.fixture
def formulas(cli, tmp_path, quick):
    """Train on ids and labels that a spreadsheet would run, and return the ids."""
    keys = tables(40, "a")
    ids = ["=1+1", "+cmd", "-a", "@SUM(A1)", "-7", 'a,"b"', "NA", *keys["labels"]["id"][7:]]
    keys["labels"] = pd.DataFrame({"id": ids, "y": ["=BAD()", "@risk"] * 20})
    keys["parties"]["a"]["id"] = ids
    write(keys, tmp_path)
    cli("train --labels labels.csv --target y --party a.csv --out m --defense none --rounds 1")
    return ids


def test_formulas_stay_text_and_the_ids_join_back(cli, formulas):
    assert cli("predict m --party a.csv --out p.csv").status == 0
    with Path("p.csv").open(newline="") as file:
        ids, predictions, *_ = zip(*list(csv.reader(file))[1:], strict=True)
    assert ids[:7] == ("'=1+1", "'+cmd", "'-a", "'@SUM(A1)", "-7", 'a,"b"', "NA")
    assert [unescape(id_) for id_ in ids] == formulas
    assert set(predictions) <= {"'=BAD()", "'@risk"}
    assert cli("predict m --party a.csv --rows p.csv --out again.csv").status == 0
    assert Path("again.csv").read_bytes() == Path("p.csv").read_bytes()


def test_a_mistake_leaves_the_earlier_predictions_and_the_inputs(cli, formulas):
    Path("p.csv").write_text("earlier")
    before = Path("a.csv").read_bytes()
    for line, words in {
        "m --party a.csv --out a.csv": "one of the inputs",
        "m --party a.csv --out m/metrics.json": "written as CSV",
        "m --out p.csv": "--party",
        "elsewhere --party a.csv --out p.csv": "holds no trained model",
        "m --party labels.csv --out p.csv": "no party 'labels'",
        "m --party a=labels.csv --out p.csv": "missing here",
        "m --party a.csv --rows gone.csv --out p.csv": "no such file",
        "m --party a.csv --set parties.b.id=uid --out p.csv": "no party 'b'",
    }.items():
        ran = cli(f"predict {line}")
        assert (ran.status, len(ran.err.splitlines())) == (2, 1)
        assert words in ran.err
    assert (Path("p.csv").read_text(), Path("a.csv").read_bytes()) == ("earlier", before)


@pytest.mark.slow
def test_the_id_flag_leaves_a_party_that_had_an_id_of_its_own(cli, tmp_path, quick):
    keys = tables(60, ["a", "b"])
    keys["parties"]["b"] = keys["parties"]["b"].rename(columns={"id": "uid"})
    write(keys, tmp_path)
    flags = "--party a.csv --party b.csv"
    cli(f"train --labels labels.csv --target y {flags} --set parties.b.id=uid --rounds 1 --out m")
    keys["parties"]["a"].rename(columns={"id": "customer"}).to_csv("a.csv", index=False)
    assert cli(f"predict m {flags} --id customer --set party.decimal=. --out p.csv").status == 0
    assert pd.read_csv("p.csv")["missing"].isna().tolist() == [True] * 60
