import numpy as np
import pandas as pd
import pytest

from flwr_vfl import Party, predict, train
from flwr_vfl.cli import main
from tests.federations import write
from tests.scorecards.conftest import job


def check_points(scored, kind):
    points = scored.filter(like="points_")
    assert list(points) == [f"points_{name}" for name in ("base", "a", "b", "c", "label-holder")]
    chance = scored["probability"]
    total = scored["prediction"] if kind == "regression" else np.log(chance / (1 - chance))
    assert np.allclose(points.sum(axis=1), total, atol=1e-4)
    assert {*scored["reasons"].str.split("|").explode()} <= {"a", "b", "c", "age", "noise", ""}
    assert (
        scored["reasons"].str.contains("age").sum()
        > scored["reasons"].str.startswith("noise").sum()
    )


@pytest.mark.slow
def test_points_add_up_and_keep_their_bound(scorecard):
    folder, keys, kind = scorecard
    scored = predict(folder, keys["parties"], rows=keys["labels"], explain=True, certify=True)
    check_points(scored, kind)
    unit = 1.1 * pd.read_csv(keys["labels"])["y"].std() if kind == "regression" else 1
    assert scored[["points_b", "points_c"]].abs().max().max() <= 0.5 * unit
    value = scored["prediction" if kind == "regression" else "probability"]
    assert (scored["low"] <= value + 1e-9).all()
    assert (value <= scored["high"] + 1e-9).all()
    assert ("certified" in scored) == (kind != "regression")


def test_the_first_reason_moved_the_score_most_in_its_direction(scorecard):
    folder, keys, _ = scorecard
    scored = predict(folder, keys["parties"], explain=True)
    points = scored.filter(like="points_").drop(columns="points_base")
    towards = points.mul(np.sign(points.sum(axis=1)), axis=0)
    assert ("points_" + scored["reasons"].str.split("|").str[0] == towards.idxmax(axis=1)).all()


@pytest.mark.parametrize("kind", ["binary", "multiclass", "regression"])
@pytest.mark.slow
def test_a_neural_model_gives_the_same_columns_by_shapley_values(kind, tmp_path, quick):
    train(**(keys := job(kind)), out=tmp_path, rounds=3, defense="none", seed=0)
    scored = predict(tmp_path, keys["parties"], rows=keys["labels"], explain=True)
    check_points(scored, kind)
    assert (scored["points_b"][scored["missing"] == "b"] == 0).all()


@pytest.mark.slow
def test_a_partner_releases_only_its_agreed_codes_and_can_look_up_its_columns(tmp_path, capsys):
    keys = write(job("regression", 1500), tmp_path)
    coded = Party(data=keys["parties"]["a"], reason_codes={"x0": "R1 high|low", "x1": "R2"})
    parties = keys["parties"] | {"a": coded}
    train(**keys | {"parties": parties}, out=tmp_path / "m", scorecard=True, seed=0)
    for matching in ("plain", "private"):
        scored = predict(tmp_path / "m", keys["parties"], explain=True, matching=matching)
        reasons = scored["reasons"].str.split("|").explode().value_counts()
        assert set(reasons.index) <= {"a", "b", "c", "a: R1 high/low", "a: R2", "label-holder"}
        assert reasons["a: R1 high/low"] > 5 * reasons.get("a: R2", 0)
    store, data = tmp_path / "m/parties/a", pd.read_csv(keys["parties"]["a"], dtype={"id": str})
    top = data["id"][data["x0"].idxmax()]
    with pytest.raises(SystemExit, match="0"):
        main(["explain", str(store), "--data", str(keys["parties"]["a"]), "--id", top])
    assert (
        next(line for line in capsys.readouterr().out.splitlines() if top in line).split()[1]
        == "x0"
    )
    with pytest.raises(SystemExit, match="0"):
        main(["log", str(store)])
    assert "2 released version(s) reveal at most 6.17 bits" in capsys.readouterr().out
