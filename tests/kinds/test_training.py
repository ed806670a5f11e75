"""Each kind through a whole training and its predictions, at a party and at the label holder."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from torch import nn

from flwr_vfl import Party, predict, train
from flwr_vfl.errors import InputError

pytestmark = pytest.mark.slow

ROWS, UNTIL = 600, pd.Timestamp("2025-06-01")
IDS = np.array([f"c{row:03}" for row in range(ROWS)])
CLASSES = np.random.default_rng(0).integers(0, 2, ROWS)
LABELS = {"labels": pd.DataFrame({"id": IDS, "y": CLASSES}), "target": "y", "seed": 0}


def purchases(until=UNTIL):
    """Class 1 spends more before `until`, and everybody's later purchases say the opposite."""
    rng, owners = np.random.default_rng(1), np.repeat(np.arange(ROWS), 8)
    days = np.where(np.arange(len(owners)) % 8, -rng.integers(1, 100, len(owners)), 5)
    amounts = rng.uniform(10, 30, len(owners)) + 20 * (CLASSES[owners] == (days < 0))
    when = until + pd.to_timedelta(days, unit="D")
    return pd.DataFrame({"id": IDS[owners], "when": when, "amount": amounts})


def accuracy(scored):
    truth = pd.Series(CLASSES.astype(str), IDS)
    return (scored["prediction"].to_numpy() == truth[scored["id"]].to_numpy()).mean()


def test_a_log_predicts_from_its_own_cut_off_with_reasons_and_sealed_rows(tmp_path):
    shop = Party(data=purchases(), time="when", until=UNTIL, reason_codes={"amount": "Spending"})
    metrics = train(**LABELS, parties={"shop": shop}, out=tmp_path)
    assert metrics["test"]["auc"] > 0.95
    first = predict(tmp_path, {"shop": shop}, explain=True)
    assert first["reasons"].str.contains("Spending").mean() > 0.4
    later = purchases(until := UNTIL + pd.Timedelta(days=300))
    for scored in (
        predict(tmp_path, {"shop": later[later["when"] < until]}),
        predict(tmp_path, {"shop": later}, until=until, matching="private"),
    ):
        assert scored["probability"].equals(first["probability"])


def test_the_label_holders_own_log_and_a_partys_images(tmp_path):
    (scans := tmp_path / "scans").mkdir()
    for row, id_ in enumerate(IDS):
        pixels = np.random.default_rng(row).integers(0, 200, (6, 6), np.uint8)
        Image.fromarray(pixels + np.uint8(50 * CLASSES[row] * (row % 2))).save(scans / f"{id_}.png")
    (scans / "c007.png").write_bytes(b"")
    log, out = purchases().merge(LABELS["labels"]), tmp_path / "model"
    keys = LABELS | {"labels": log, "time": "when", "until": UNTIL, "parties": {"clinic": scans}}
    metrics = train(**keys, out=out)
    assert metrics["test"]["auc"] > 0.95
    assert any("'c007.png'" in note for note in metrics["notes"])
    later = purchases(until := UNTIL + pd.Timedelta(days=300))
    scored = predict(out, {"clinic": scans}, rows=later[later["when"] < until], explain=True)
    assert accuracy(scored) > 0.95
    assert scored["id"][scored["missing"] == "clinic"].tolist() == ["c007"]
    assert scored["reasons"].str.contains(r"amount: \w+, last \d+ days").any()
    log.loc[0, "y"] = 1 - log.loc[0, "y"]
    with pytest.raises(InputError, match="'c000' has more than one value in the column 'y'"):
        train(**keys, out=tmp_path / "other")


def test_the_label_holders_own_text_and_a_module_on_token_ids(tmp_path, quick):
    rng = np.random.default_rng(2)
    tokens = rng.integers(0, 50, (ROWS, 4))
    notes = [f"order {n} was {['late', 'fine'][c]} as usual" for n, c in enumerate(CLASSES)]
    own = LABELS["labels"].assign(note=notes)
    party = Party(data=(IDS, tokens), bottom=nn.EmbeddingBag(50, 4), columns={"x": "raw"})
    train(**LABELS | {"labels": own}, parties={"shop": party}, out=tmp_path)
    scored = predict(tmp_path, {"shop": party}, rows=own.drop(columns="y"))
    assert accuracy(scored) > 0.95
    assert (scored["missing"] == "").all()
