import datetime
import json

import numpy as np
import pandas as pd
import pytest

from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.data.labels.reading import read_labels
from flwr_vfl.data.options import LabelOptions, ReadOptions
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.data.values.placeholders import find_placeholders
from flwr_vfl.errors import InputError

RNG = np.random.default_rng(0)
AGES = RNG.normal(40, 10, 600).round()
DAYS = (pd.Timestamp("2020-01-01") + pd.to_timedelta(30 * AGES, unit="D")).strftime("%Y-%m-%d")


@pytest.mark.parametrize("share", [0.02, 0.3, 0.9])
@pytest.mark.parametrize(
    ("cells", "code"),
    [(AGES, "-9999"), (AGES, "999999999"), (DAYS, "9999-12-31"), (DAYS, "1900-01-01")],
)
def test_a_placeholder_scores_as_a_blank_and_is_named(column, fit, cells, code, share):
    gone = np.arange(len(cells)) < share * len(cells)
    coded, blank = (column(np.where(gone, filler, np.asarray(cells, str))) for filler in (code, ""))
    fitted = fit(coded)
    restored = Preprocessor.from_state(json.loads(json.dumps(fitted.state())))
    np.testing.assert_array_equal(restored.transform(coded), fit(blank).transform(blank))
    assert f"has {code} in" in fitted.notes[0]


def test_each_code_and_the_blanks_keep_a_flag_of_their_own(column, fit):
    table = column([-9999, -9998, 999, ""] * 30 + list(AGES))
    features = fit(table).transform(table)[:4]
    np.testing.assert_array_equal(features[:, 1:], np.eye(4))
    assert len(set(features[:, 0])) == 1


@pytest.mark.parametrize(
    "values",
    [
        RNG.lognormal(3, 2, 5000).round(),
        RNG.poisson(0.3, 5000),
        np.minimum(RNG.lognormal(3, 1, 5000), 200),
        RNG.lognormal(3, 1, 5000) * (RNG.random(5000) < 0.1),
        np.append(AGES, 1e9),
        [0, 9999] * 50,
    ],
    ids=["heavy tail", "counts", "capped", "mostly zero", "one typo", "two values"],
)
def test_ordinary_columns_have_none(values):
    assert find_placeholders(np.array(values, float)) == ()


def test_a_code_is_found_beside_a_flag_and_beyond_a_heavy_tail():
    assert find_placeholders(np.array([0, 1, -9999.0] * 50)) == (-9999,)
    amounts = np.concatenate([RNG.lognormal(3, 2, 5000), [-9999.0] * 3000])
    assert find_placeholders(amounts) == (-9999,)


def test_a_code_is_found_behind_typos_and_just_below_amounts():
    assert find_placeholders(np.r_[AGES, [9999] * 3000, np.arange(20) * 777 + 12000]) == (9999,)
    assert find_placeholders(np.r_[RNG.lognormal(10.5, 0.6, 900), [-9999] * 300]) == (-9999,)


def test_the_last_microsecond_of_9999_is_a_placeholder(column, fit):
    assert "9999-12-31" in fit(column([str(datetime.datetime.max)] * 300 + list(DAYS))).notes[0]


@pytest.mark.parametrize("declared", [[-1, 99], {"V": [-1, "99"]}])
def test_declared_codes_count_however_near_and_even_if_training_had_none(column, fit, declared):
    fitted = fit(column([-1, ""] * 20 + list(range(50)) * 2), placeholders=declared)
    near, unseen, blank = fitted.transform(column([-1, 99, ""]))
    assert (near[0], list(near[1:])) == (blank[0], [1, 0])
    np.testing.assert_array_equal(unseen, blank)
    assert fitted.notes == []


def test_a_declared_date_may_be_tomls_and_a_word_is_refused(column, fit):
    table = column(["2023-01-01"] * 5 + list(DAYS))
    assert (
        "placeholder 2023-01-01"
        in fit(table, placeholders=datetime.date(2023, 1, 1)).describe()[0][2]
    )
    with pytest.raises(InputError, match="'unknown' is neither a number nor a date"):
        fit(table, placeholders=["unknown"])
    with pytest.raises(InputError, match="'placeholders' entry 'w'"):
        fit(table, placeholders={"w": [1]})


def test_an_array_has_placeholders_too_but_its_zeros_are_values(fit):
    gone = np.arange(len(AGES)) % 3 == 0
    coded, blank = (
        read_table(
            np.column_stack([np.where(gone, filler, AGES), ~gone * (AGES + 200)]), ReadOptions()
        )
        for filler in (-9999, np.nan)
    )
    fitted = fit(coded)
    restored = Preprocessor.from_state(json.loads(json.dumps(fitted.state())))
    np.testing.assert_array_equal(restored.transform(coded), fit(blank).transform(blank))
    assert "-9999 in x[0]" in fitted.notes[0]
    assert coded.array[0, 0] == -9999


def test_placeholders_that_would_erase_a_class_are_named():
    labels = pd.DataFrame({"id": range(40), "y": [-1, 1] * 20})
    with pytest.raises(InputError, match="without its placeholders"):
        read_labels(labels, LabelOptions(target="y", placeholders=[-1]))
