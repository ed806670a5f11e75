import datetime
import json

import numpy as np
import pandas as pd
import pytest

from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.data.labels.reading import read_labels
from flwr_vfl.data.options import LabelOptions, ReadOptions
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.data.values.repeats import find_repeats
from flwr_vfl.errors import InputError

RNG = np.random.default_rng(0)
AGES = RNG.normal(40, 10, 600).round()
DAYS = (pd.Timestamp("2020-01-01") + pd.to_timedelta(30 * AGES, unit="D")).strftime("%Y-%m-%d")


def far_codes(values):
    found = find_repeats(np.array(values, float))
    return found.values[found.far].tolist()


@pytest.mark.parametrize("share", [0.02, 0.3, 0.9])
@pytest.mark.parametrize(
    ("cells", "code"),
    [(AGES, "-9999"), (AGES, "999999999"), (DAYS, "9999-12-31"), (DAYS, "1900-01-01")],
)
def test_a_far_code_keeps_its_order_and_leaves_the_scale_alone(column, fit, cells, code, share):
    gone = np.arange(len(cells)) < share * len(cells)
    coded, blank = (column(np.where(gone, filler, np.asarray(cells, str))) for filler in (code, ""))
    fitted = Preprocessor.from_state(json.loads(json.dumps(fit(coded).state())))
    features, (layout,) = fitted.transform(coded), fitted.layout
    np.testing.assert_array_equal(features[~gone, 0], fit(blank).transform(blank)[~gone, 0])
    value = layout.quantities(features)[:, 0]
    assert value[0] > value[~gone].max() if code[0] == "9" else value[0] < value[~gone].min()
    identities = layout.identities(features)
    assert identities[0] >= 0
    np.testing.assert_array_equal(identities == identities[0], gone)


def test_each_code_and_the_blanks_keep_an_identity_and_a_feature_of_their_own(column, fit):
    table = column([-9999, -9978, 999, ""] * 30 + list(AGES))
    features, (layout,) = fit(table).transform(table)[:4], fit(table).layout
    np.testing.assert_array_equal(features[:, 1:], np.eye(4))
    assert len(set(layout.identities(features)) - {-1}) == 4
    low, near, high, blank = layout.quantities(features)[:, 0]
    assert low < near < high
    assert np.isnan(blank)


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
def test_ordinary_columns_have_no_far_code(values):
    assert not far_codes(values)


def test_a_code_is_far_beside_a_flag_a_heavy_tail_and_typos():
    assert far_codes([0, 1, -9999] * 50) == [-9999]
    assert far_codes(np.r_[RNG.lognormal(3, 2, 5000), [-9999] * 3000]) == [-9999]
    assert far_codes(np.r_[AGES, [9999] * 3000, np.arange(20) * 777 + 12000]) == [9999]


def test_the_last_microsecond_of_9999_leaves_the_scale_alone(column, fit):
    table = column([str(datetime.datetime.max)] * 300 + list(DAYS))
    assert fit(table).transform(table)[300:, 0].std() > 0.9


@pytest.mark.parametrize("declared", [[-1, 99], {"V": [-1, "99"]}])
def test_declared_codes_count_however_near_and_even_if_training_had_none(column, fit, declared):
    fitted = fit(column([-1, ""] * 20 + list(range(50)) * 2), placeholders=declared)
    near, unseen, blank = fitted.transform(column([-1, 99, ""]))
    assert (near[0], list(near[1:])) == (blank[0], [1, 0])
    np.testing.assert_array_equal(unseen, blank)
    assert fitted.notes == []


def test_a_declared_date_may_be_tomls_and_a_word_is_refused(column, fit):
    table = column(["2023-01-01"] * 5 + list(DAYS))
    fitted = fit(table, placeholders=datetime.date(2023, 1, 1))
    days = fitted.layout[0].quantities(fitted.transform(table))[:, 0]
    np.testing.assert_array_equal(np.isnan(days), np.append([True] * 5, DAYS == "2023-01-01"))
    with pytest.raises(InputError, match="'unknown' is neither a number nor a date"):
        fit(table, placeholders=["unknown"])
    with pytest.raises(InputError, match="'placeholders' entry 'w'"):
        fit(table, placeholders={"w": [1]})


def test_an_array_has_far_codes_too_but_its_zeros_are_values(fit):
    gone = np.arange(len(AGES)) % 3 == 0
    coded, blank = (
        read_table(
            np.column_stack([np.where(gone, filler, AGES), ~gone * (AGES + 200)]), ReadOptions()
        )
        for filler in (-9999, np.nan)
    )
    fitted = fit(coded)
    restored = Preprocessor.from_state(json.loads(json.dumps(fitted.state())))
    features = restored.transform(coded)
    np.testing.assert_array_equal(features[~gone], fit(blank).transform(blank)[~gone, :2])
    np.testing.assert_array_equal(restored.layout[0].identities(features), gone - 1)
    assert restored.layout[1].identity_count == 0
    assert coded.array[0, 0] == -9999


def test_placeholders_that_would_erase_a_class_are_named():
    labels = pd.DataFrame({"id": range(40), "y": [-1, 1] * 20})
    with pytest.raises(InputError, match="without its placeholders"):
        read_labels(labels, LabelOptions(target="y", placeholders=[-1]))
