import json

import numpy as np
import pandas as pd
import pytest

from flwr_vfl.data.features.preprocessing import NoFeaturesError, Preprocessor
from flwr_vfl.data.features.scaling import BOUND
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.errors import InputError

ROWS = 200


def people(seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": [f"p{row}" for row in range(ROWS)],
            "income": np.where(rng.random(ROWS) < 0.1, np.nan, rng.lognormal(10, 1, ROWS)),
            "city": rng.choice(["Oslo", "007", "HB.SJ.02"], ROWS),
            "member": rng.choice(["Yes", "no"], ROWS),
            "joined": np.datetime64("2020-01-01") + rng.integers(0, 900, ROWS),
            "cents": rng.choice(10**8, ROWS, replace=False),
            "serial": 5000 + rng.permutation(ROWS),
            "accountId": rng.choice(10**8, ROWS, replace=False),
            "email": [f"user{row}@example.org" for row in range(ROWS)],
            "comment": [f"Caller Number{row}" for row in range(ROWS)],
            "same": "x",
            "blank": "N/A",
        }
    )


def reloaded(fitted):
    return Preprocessor.from_state(json.loads(json.dumps(fitted.state(), allow_nan=False)))


def test_columns_are_recognised_or_left_out_with_a_note(read, fit):
    fitted = fit(read(people().to_csv(index=False)))
    kinds = [kind for _, kind, _ in fitted.describe()]
    assert kinds == ["number", "category", "boolean", "date", "number"] + ["ignore"] * 6
    reasons = ["an id", "an id", "an id", "a name", "constant", "empty"]
    assert all(why in note for why, note in zip(reasons, fitted.notes, strict=True))
    widths = {"income": 2, "city": 3, "member": 1, "joined": 5, "cents": 1}
    assert fitted.feature_names == [name for name, width in widths.items() for _ in range(width)]
    assert fitted.shape == (12,)


def test_kinds_can_be_overridden(read, fit):
    table = read(people().to_csv(index=False))
    chosen = {"SERIAL": "number", "income": "ignore", "member": "category"}
    kinds = {name: kind for name, kind, _ in fit(table, columns=chosen).describe()}
    assert [kinds["serial"], kinds["income"], kinds["member"]] == list(chosen.values())
    with pytest.raises(InputError, match="Did you mean 'income'"):
        fit(table, columns={"incom": "number"})
    with pytest.raises(InputError, match="column 'email' on line 2 is not a date"):
        fit(table, columns={"email": "date"})


def test_other_rows_have_no_influence_on_the_fit(read, fit):
    frame = people().astype(str)
    changed = frame.copy()
    changed.iloc[100:, 1:] = "word"
    first, second = (read(data.to_csv(index=False)) for data in (frame, changed))
    rows = np.arange(100)
    assert fit(first, rows).describe() == fit(second, rows).describe()
    expected = fit(first, rows).transform(first)
    np.testing.assert_array_equal(fit(second, rows).transform(first), expected)


def test_a_row_alone_in_a_new_file_gets_the_same_features(read, fit):
    frame = people()
    table = read(frame.to_csv(index=False))
    fitted = fit(table)
    expected = fitted.transform(table)
    assert expected.dtype == np.float32
    for row in range(12):
        alone = read(frame[row : row + 1].to_csv(index=False))
        np.testing.assert_array_equal(reloaded(fitted).transform(alone)[0], expected[row])
    assert fitted.transform(table.take(np.array([], int))).shape == (0, 12)


def test_prediction_takes_another_order_extras_and_other_case(read, fit):
    fitted = fit(table := read("id,Net Pay,city\na,1,x\nb,2,y\n"))
    later = read("CITY,y,id,net_pay\nX ,0,a,1\ny,1,b,2\n")
    np.testing.assert_array_equal(fitted.transform(later), fitted.transform(table))
    with pytest.raises(InputError, match=r"party\.csv: .*'city', missing here.*'cty'"):
        fitted.transform(read("id,Net Pay,cty\na,1,x\n"))


def test_an_unseen_category_is_zeros_and_noted(column, fit):
    later = column(["b", "c"])
    fitted = fit(column(["a", "b"]))
    assert fitted.transform(later).tolist() == [[0, 1], [0, 0]]
    fitted.check(later)
    assert "'c' in column 'v' on line 3" in later.notes[0]


def test_many_categories_stay_bounded(column, fit):
    table = column([f"c{row % 150}" for row in range(450)] + ["c99"] * 5)
    assert fit(table).shape == (112,)
    features = fit(table, max_categories=1).transform(table)
    assert features.sum(axis=0).tolist() == [8, 447]


def test_letter_codes_are_not_taken_for_booleans(column, fit):
    assert fit(column(["f", "n", "f", "n"])).shape == (2,)


def test_one_stray_word_is_reported_and_the_column_stays_numeric(column, fit):
    table, clean = column([1, 2, "oops", 4, 5]), column([1, 2, "", 4, 5])
    fitted = fit(table)
    assert fitted.notes == ["'oops' in column 'v' on line 4 is not a number: read as missing."]
    np.testing.assert_array_equal(fitted.transform(table), fit(clean).transform(clean))
    later = column([3, "n/a", "later"])
    fitted.check(later)
    assert "'later' in column 'v' on line 4" in later.notes[0]


@pytest.mark.parametrize("word", ["", "NA", "n/a", "NULL", "None", "nan", "-", "?", "#N/A"])
def test_a_missing_number_is_the_median_with_a_flag(column, fit, word):
    table = column([1, 2, 9, word])
    fitted = fit(table)
    features = fitted.transform(table)
    assert features[3, 0] == features[1, 0]
    assert features[:, 1].tolist() == [0, 0, 0, 1]
    assert not fitted.notes


def test_heavy_tails_are_softened_in_order(column, fit):
    values = np.sort(np.random.default_rng(0).standard_cauchy(500))
    table = column(["-inf", *values, 1e15, "inf"])
    scaled = fit(table).transform(table)[:, 0]
    assert (np.diff(scaled) >= 0).all()
    assert np.abs(scaled).max() <= BOUND
    # Plain standardising would squeeze the middle half into a width of 1e-14.
    assert scaled[375] - scaled[125] > 0.1
    fitted = fit(table := column(values))
    assert fitted.transform(table).mean() == pytest.approx(0, abs=0.02)
    assert fitted.transform(table).std() == pytest.approx(1, abs=0.05)


def test_no_usable_column(read, fit):
    for data in ("id\na\nb\n", "id,v,w\na,1,\nb,1,\n"):
        with pytest.raises(NoFeaturesError, match=r"party\.csv"):
            fit(read(data))


@pytest.mark.filterwarnings("error")
def test_a_matrix_keeps_its_width_and_stays_bounded(fit):
    array = np.random.default_rng(0).normal(50, 9, (60, 6))
    array[:, 1], array[:, 2] = 3, np.nan
    array[:3, 3] = np.inf, 1.7e308, -1.7e308
    array[:, 4] = np.arange(60) == 0
    array[50:, 1] = 1e9
    table = read_table(array, ReadOptions())
    fitted = reloaded(fit(table, np.arange(50)))
    features = fitted.transform(table)
    assert fitted.feature_names == [*(f"x[{column}]" for column in range(6)), "x[2]"]
    assert np.abs(features).max() <= BOUND
    assert not features[:, 1:3].any()
    assert features[:50, [0, 4, 5]].std(axis=0) == pytest.approx(1, abs=1e-5)
    with pytest.raises(InputError, match=r"shape \(6,\), and this has shape \(5,\)"):
        fitted.transform(read_table(array[:, :5], ReadOptions()))


def test_images_are_channels_first_and_can_be_restored(fit):
    images = np.random.default_rng(0).integers(0, [256, 100, 50], (20, 5, 6, 3)).astype(np.uint8)
    first = images.transpose(0, 3, 1, 2)
    for array, expected in ((images, first), (first, first), (images[..., 0], first[:, :1])):
        table = read_table(array, ReadOptions())
        fitted = reloaded(fit(table))
        features = fitted.transform(table)
        assert fitted.shape == expected.shape[1:]
        assert features.mean(axis=(0, 2, 3)) == pytest.approx(0, abs=1e-5)
        assert features.std(axis=(0, 2, 3)) == pytest.approx(1, abs=1e-5)
        np.testing.assert_allclose(fitted.restore_image(features), expected / 255, atol=1e-6)
