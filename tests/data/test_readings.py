"""What a learner gets from a column: its quantities and its identities."""

import json

import numpy as np
import pandas as pd
import pytest

from flwr_vfl.data.features.layout import Column, Marks
from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.errors import InputError


def table_of(cells):
    return read_table(pd.DataFrame({"id": range(len(cells)), "v": cells}), ReadOptions())


@pytest.fixture
def readings(fit):
    """Fit to `cells`, store and restore. Return the layout and the two readings of `later`."""

    def readings(cells, later=None, **options):
        state = fit(table_of(cells), **options).state()
        fitted = Preprocessor.from_state(json.loads(json.dumps(state, allow_nan=False)))
        (layout,), features = fitted.layout, fitted.transform(table_of(later or cells))
        assert not fitted.is_first_layout
        return layout, layout.quantities(features), layout.identities(features)

    return readings


def assert_told_apart(cells, identities, layout):
    assert 0 <= identities.min() <= identities.max() < layout.identity_count
    pairs = set(zip(cells, identities, strict=True))
    assert len(pairs) == len(set(cells)) == len(set(identities))


def assert_in_order(values, quantity):
    order = np.argsort(values)
    np.testing.assert_array_equal(np.sign(np.diff(quantity[order])), np.diff(np.sort(values)) > 0)


@pytest.mark.parametrize("count", [1, 100, 101, 108, 127, 128, 10_001])
@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_marks_give_back_every_identity(count, precision):
    marks, identities = Marks.of(count), np.arange(-1, count)
    features = np.zeros((count + 1, marks.width), np.float32)
    marks.write(identities, features)
    np.testing.assert_array_equal(marks.read(features.astype(precision)), identities)
    assert marks.width <= 166


def test_thousands_of_categories_stay_apart_in_few_features(readings):
    cells = [f"M{merchant}" for merchant in range(3000)] * 2
    layout, quantities, identities = readings([*cells, "once", "only"], [*cells, "once", "new"])
    assert_told_apart([*cells, "rest", "rest"], identities, layout)
    assert (layout.is_category, layout.stop, quantities.shape[1]) == (True, 145, 0)


def test_common_categories_are_kept_among_many_that_occur_once(readings):
    cells = [f"shop {number}" for number in range(600)] + ["amazon", "ebay"] * 200
    layout, _, identities = readings(cells)
    assert_told_apart(["rest"] * 600 + cells[600:], identities, layout)


@pytest.mark.parametrize(
    "codes",
    [
        np.random.default_rng(0).choice(np.arange(117_000, 123_000), 80, replace=False),
        np.random.default_rng(0).choice(99_999, 1000, replace=False),
        np.arange(400),
        np.add.outer([1e12, 3e12, 8e12], [1, 2, 5, 11]).ravel(),
    ],
    ids=["roles", "postcodes", "numbered", "long"],
)
def test_codes_made_of_digits_are_identities_and_keep_their_order(readings, codes):
    cells = np.tile(codes, 15)
    layout, quantities, identities = readings(cells)
    assert_told_apart(cells, identities, layout)
    assert (np.diff(quantities[np.argsort(cells), 0]) >= 0).all()
    assert np.ptp(quantities[:, 0]) > 2
    assert layout.stop <= 101


def test_a_blank_or_a_new_code_takes_no_other_codes_identity(readings):
    _, _, identities = readings(list(range(101)) * 5, [50, None, 50.5, 200])
    assert identities[0] >= 0
    assert identities[1:].tolist() == [-1, -1, -1]


def test_a_rare_special_code_is_a_quantity_an_identity_and_a_feature(readings, fit):
    cells = np.r_[[99] * 25, np.random.default_rng(0).poisson(0.15, 10_000)]
    _, quantities, identities = readings(cells)
    assert_in_order(cells, quantities[:, 0])
    np.testing.assert_array_equal(identities == identities[0], cells == 99)
    features = fit(table_of(cells)).transform(table_of(cells))
    assert ((cells == 99) == features.T).all(1).any()


def test_round_values_that_fill_most_of_a_column_keep_their_order(readings):
    rng = np.random.default_rng(0)
    cells = np.r_[rng.choice([0.5, 0.75, 0.85, 0.9, 1], 1500), rng.uniform(0.73, 0.76, 24).round(4)]
    layout, quantities, identities = readings(cells)
    assert_in_order(cells, quantities[:, 0])
    assert_told_apart(cells[:1500], identities[:1500], layout)


def test_codes_with_a_letter_stay_apart_among_numbers(readings):
    cells = [*map(str, range(400, 430))] * 30 + ["V45", "V57", "E878", ""] * 5
    layout, quantities, identities = readings(cells)
    assert_told_apart(cells, identities, layout)
    assert_in_order(np.array(cells[:900], int), quantities[:900, 0])
    assert np.isnan(quantities[900:]).all()


@pytest.mark.parametrize("decimals", [0, 1, 2, 4])
@pytest.mark.parametrize("shape", ["normal", "lognormal"])
def test_a_rounded_measurement_is_one_feature_without_identities(readings, decimals, shape):
    cells = (20 * getattr(np.random.default_rng(0), shape)(size=50_000)).round(decimals)
    layout, _, _ = readings(cells)
    assert (layout.stop, layout.identity_count) == (1, 0)


@pytest.mark.parametrize(
    "layout", ["{} bhp", "{}万", "{}°C", "{} m2", "{} km/h", "${}/month", "{},5 kg", "{} Years"]
)
def test_a_number_with_a_unit_reads_as_the_number(readings, layout):
    numbers = np.random.default_rng(0).integers(1, 900, 200)
    quantities = readings([layout.format(number) for number in numbers])[1]
    np.testing.assert_allclose(quantities, readings(numbers)[1], atol=1e-6)


def test_a_second_unit_is_told_apart_and_a_plural_is_not(readings):
    cells = ["1 year", "2 years", "5 years", "2 months", "5 months"] * 9
    quantities = readings(cells)[1][:5]
    assert_in_order([1, 2, 5, 2, 5], quantities[:, 0])
    assert quantities[:, 1:].tolist() == [[0], [0], [0], [1], [1]]


@pytest.mark.parametrize("layout", ["%H:%M:%S", "%H:%M", "%I:%M %p"])
def test_a_time_of_day_has_its_order_and_its_cycle(readings, layout):
    minutes = np.random.default_rng(0).integers(1440, size=300)
    quantities = readings(pd.to_datetime(minutes, unit="m").strftime(layout))[1]
    assert_in_order(minutes, quantities[:, 0])
    np.testing.assert_allclose(quantities[:, 2], np.cos(2 * np.pi * minutes / 1440), atol=1e-6)


@pytest.mark.parametrize("join", ["|".join, "; ".join, ",".join, str, list])
def test_each_tag_of_a_list_is_a_quantity(readings, join):
    held = np.random.default_rng(0).random((300, 12)) < 0.3
    quantities = readings([join([f"t{tag}" for tag in np.flatnonzero(row)]) for row in held])[1]
    assert_in_order(held.sum(1), quantities[:, 0])
    assert sorted(quantities[:, 1:].T.tolist()) == sorted(held.T.tolist())


def test_words_with_commas_or_digits_are_still_categories(readings):
    places = [f"{town}, {land}" for town in "ABCDEF" for land in ("France", "Peru", "Chad")]
    seats = [f"{row}{letter}" for row in range(1, 9) for letter in "ABCDEF"]
    for cells in (places * 3, seats * 3, ["2WD", "4WD", "AWD", "FWD"] * 5):
        layout, _, identities = readings(cells)
        assert layout.is_category
        assert_told_apart(cells, identities, layout)


def test_a_renamed_column_can_be_mapped(read, fit):
    fitted = fit(table := read("id,pay,city\na,1,x\nb,2,y\n"))
    later = "id,Net Pay,city\na,1,x\nb,2,y\n"
    with pytest.raises(InputError, match=r'rename = \{ "NEW NAME" = "pay" \}'):
        fitted.transform(read(later))
    # One party's settings serve its old files and its new ones.
    for text in (later, later.replace("Net Pay", "pay")):
        mapped = read(text, rename={"net_pay": "pay"})
        np.testing.assert_array_equal(fitted.transform(mapped), fitted.transform(table))
    with pytest.raises(InputError, match="two columns are named 'city'"):
        read(later, rename={"Net Pay": "city"})


def test_a_fit_of_the_first_layout_reads_as_it_did(read, first_layout):
    table = read("id,v,w\na,13,c120\nb,-9999,c0\nc,,new\nd,word,c1\ne,1e9,c2\nf,7 kg,c3\n")
    features, (number, words) = first_layout.transform(table), first_layout.layout
    assert first_layout.is_first_layout
    assert Preprocessor.from_state(first_layout.state()).is_first_layout
    assert (number, words) == (Column("v", 0, 3, flags=2), Column("w", 3, 153, is_category=True))
    value = [np.arcsinh(1) / 0.5, np.nan, np.nan, np.nan, 8, np.nan]
    np.testing.assert_array_equal(number.quantities(features)[:, 0], np.float32(value))
    assert number.identities(features).tolist() == [-1, 0, 1, 1, -1, 1]
    assert words.identities(features).tolist() == [120, 0, -1, 1, 2, 3]
