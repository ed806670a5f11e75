import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from flwr_vfl import PartyHook, Predictor, VflError, predict, train
from tests.federations import tables

KEYS = tables(200)
PARTIES = KEYS["parties"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    out = tmp_path_factory.mktemp("model")
    train(**KEYS, out=out, seed=0, rounds=1)
    return out


@pytest.mark.slow
def test_a_row_gets_the_same_answer_whatever_comes_with_it(model):
    everything = predict(model, PARTIES).set_index("id")
    rows = KEYS["labels"][["id"]].sample(7, random_state=0)
    shuffled = {n: frame.iloc[::-1, ::-1].assign(extra=1) for n, frame in PARTIES.items()}
    few = predict(model, shuffled, rows=rows).set_index("id")
    pd.testing.assert_frame_equal(few, everything.loc[rows["id"]], atol=1e-5)


def test_a_predictor_answers_several_threads_as_predict_does(model):
    expected, predictor = (
        predict(model, PARTIES, certify=True),
        Predictor(model, PARTIES, certify=True),
    )
    with ThreadPoolExecutor(4) as threads:
        frames = threads.map(lambda id_: predictor.predict([id_]), expected["id"][:8])
    pd.testing.assert_frame_equal(pd.concat(frames, ignore_index=True), expected[:8], atol=1e-5)


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.Index])
def test_a_flat_list_has_ids_and_a_nested_one_stays_a_bare_array(model, form):
    predictor = Predictor(model, PARTIES, normalize_ids=True)
    for ids in ([12, 7], ["12", "7"]):
        assert predictor.predict(form(ids))[["id", "missing"]].to_numpy().tolist() == [
            ["12", ""],
            ["7", ""],
        ]
    assert predictor.predict([[12], [7]])["id"].tolist() == ["0", "1"]


def test_absent_parties_and_rows_are_named_and_a_row_that_nobody_holds_is_empty(model):
    rows = pd.DataFrame({"id": [*KEYS["labels"]["id"], "stranger"]})
    scored = predict(model, {"a": PARTIES["a"][:150], "c": PARTIES["c"]}, rows=rows)
    assert scored["missing"].tolist() == ["b"] * 150 + ["a|b"] * 50 + ["a|b|c"]
    assert (scored["prediction"][:200].astype(int) == KEYS["labels"]["y"]).mean() > 0.85
    assert scored[["prediction", "probability"]].isna().sum(axis=1).tolist() == [0] * 200 + [2]
    assert scored["failed"].eq("").all()


def test_ids_that_nearly_match_are_pointed_out_and_can_be_normalised(model, caplog):
    rows = pd.DataFrame({"id": ["7", "12"]})
    assert predict(model, PARTIES, rows=rows)["missing"].eq("a|b|c").all()
    assert "b: 2 ids would match but for leading zeros" in caplog.text
    scored = predict(model, PARTIES, rows=rows, normalize_ids=True)
    assert scored[["id", "missing"]].to_numpy().tolist() == [["7", ""], ["12", ""]]


def test_two_predictions_can_use_one_folder_at_once(model):
    class Interrupt(PartyHook):
        def on_inputs(self, inputs, context):
            predict(model, PARTIES)
            return inputs

    scored = predict(model, PARTIES | {"a": {"data": PARTIES["a"], "hooks": [Interrupt]}})
    pd.testing.assert_frame_equal(scored, predict(model, PARTIES))


@pytest.mark.parametrize(
    ("parties", "settings", "message"),
    [
        ({}, {}, "no party"),
        ({"aa": PARTIES["a"]}, {}, "no party 'aa'. Did you mean 'a'"),
        ({"a": PARTIES["a"].drop(columns="x2")}, {}, "Party 'a'.*column 'x2', missing here"),
        ({"a": np.zeros((3, 4))}, {"rows": pd.DataFrame({"id": ["0"]})}, "missing here"),
        ({"a": PARTIES["a"].drop(columns="id")}, {}, "Party 'a'.*no id column"),
        (PARTIES, {"hooks": ["laplace"]}, "trained with 0 hook"),
        (PARTIES, {"treshold": 0.3}, "Did you mean 'threshold'"),
    ],
)
def test_a_mistake_is_named(model, parties, settings, message):
    with pytest.raises(VflError, match=message):
        predict(model, parties, **settings)


@pytest.mark.slow
def test_a_party_of_another_training_is_refused_and_certificates_need_rvfr(model, tmp_path, quick):
    train(**KEYS, out=tmp_path, seed=0, rounds=1, defense="none", schedule="epoch")
    with pytest.raises(VflError, match="Certificates need"):
        predict(tmp_path, PARTIES, certify=True)
    shutil.rmtree(tmp_path / "parties/a")
    shutil.copytree(model / "parties/a", tmp_path / "parties/a")
    with pytest.raises(VflError, match="does not hold the party 'a' of this model"):
        predict(tmp_path, PARTIES)
