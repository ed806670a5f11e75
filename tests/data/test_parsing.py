import datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flwr_vfl.data.values.dates import read_dates
from flwr_vfl.data.values.numbers import read_numbers
from flwr_vfl.errors import InputError

SEEDED = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        *[("1,234.5", 1234.5), ("1.234,5", 1234.5), ("1\xa0234,5", 1234.5), ("1'234.5", 1234.5)],
        *[("12,34,567", 1234567), ("0,125", 0.125), ("1,5E3", 1500), ("+.5", 0.5), ("5.", 5)],
        *[("12%", 0.12), ("12,5 %", 0.125), ("$1,200.50", 1200.5), ("3,50 €", 3.5), ("EUR 7", 7)],
        *[("-$5", -5), ("$-5", -5), ("($5.00)", -5), ("5-", -5), ("\u22125", -5)],
        *[("\uff11\uff12", 12), ("-Infinity", -np.inf)],
    ],
)
def test_a_number_that_has_one_reading(cell, value):
    readings = read_numbers(pa.array([cell]))
    assert readings.values(".")[0] == readings.values(",")[0] == value


def test_what_is_not_a_number():
    words = ["HB.SJ.02", "1.2.3", "1,2,3", "1 2", "3-5", "5+", "$", "-", ".", "", "0x10", "5²"]
    assert not read_numbers(pa.array(words)).valid.any()


@SEEDED
@given(st.integers(-(10**12), 10**12), st.sampled_from(["", ",", " ", "'"]), st.booleans())
def test_any_way_of_writing_cents_reads_back(cents, group, swap):
    cell = f"{cents / 100:,.2f}".replace(",", group)
    cell = cell.translate(str.maketrans(",.", ".,")) if swap else cell
    assert read_numbers(pa.array([cell])).values(".")[0] == cents / 100


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("id;v\na;1.200\nb;950\nc;2,0\n", {}),
        ("id;v;w\na;1.200;0,5\nb;950;1,5\nc;2;1\n", {}),
        ("id;v\na;1.200\nb;950\nc;2\n", {"decimal": ","}),
        ("id;v;w\na;1,200;0.5\nb;950;1.5\nc;2;1\n", {}),
        ('id,v\na,"1,200"\nb,950\nc,2\n', {}),
    ],
)
def test_the_file_settles_an_ambiguous_number(read, fit, data, options):
    table, clean = read(data, **options), read("id,v\na,1200\nb,950\nc,2\n")
    expected = fit(clean).transform(clean)
    np.testing.assert_array_equal(fit(table, **options).transform(table)[:, :1], expected)


@pytest.mark.parametrize("cell", ["1.200", "1,200"])
def test_an_ambiguous_number_is_not_guessed(column, fit, cell):
    with pytest.raises(InputError, match=f"'{cell}' in column 'v' on line 3.*decimal ="):
        fit(column(["950", cell], ";"))


def test_prediction_keeps_the_decimal_mark_of_training(column, read, fit):
    fitted = fit(column(["0,5", "900", "1.500", "2.000,5"], ";"))
    expected = fitted.transform(column(["1200"]))
    np.testing.assert_array_equal(fitted.transform(column(["1.200"], ";")), expected)
    with pytest.raises(InputError, match=r"'1,200' .* could be misread"):
        fitted.transform(read('id,v,w\na,"1,200",0.5\n'))
    np.testing.assert_array_equal(fitted.transform(column(["1,200"], decimal=".")), expected)


@SEEDED
@given(
    st.datetimes(datetime.datetime(1970, 1, 1), datetime.datetime(2068, 1, 1)),
    st.sampled_from(
        [
            *[("%Y-%m-%dT%H:%M", "mdy"), ("%Y/%m/%d %H:%M:00", "dmy"), ("%d.%m.%Y %H:%M", "dmy")],
            *[("%m/%d/%y %I:%M %p", "mdy"), ("%d-%b-%y %H:%M", "mdy"), ("%y/%m/%d %H:%M", "ymd")],
            *[("%A, %B %d, %Y %H:%M", "dmy"), ("%a, %d %b %Y %H:%M:00 +0000", "dmy")],
        ]
    ),
)
def test_any_way_of_writing_a_date_reads_back(moment, layout):
    minutes = (moment - datetime.datetime(1970, 1, 1)) // datetime.timedelta(minutes=1)
    days = read_dates([moment.strftime(layout[0])], layout[1])
    assert days[0] == pytest.approx(minutes / 1440, abs=1e-6)


def test_time_zones_and_what_is_not_a_date():
    zoned = ["1970-01-02T06:00+06:00", "1.1.1970 18:00 -0600"]
    assert list(read_dates(zoned, "dmy")) == [1, 1]
    assert np.isnan(read_dates(["HB.SJ.02", "31/02/2020", "may", "1.2.3", "10-20"], "dmy")).all()


def test_day_and_month_are_never_guessed(column, read, fit):
    clean = column(["2024-02-01", "2024-04-03"])
    expected = fit(clean).transform(clean)
    table = column(["01/02/2024", "03/04/2024"])
    with pytest.raises(InputError, match=r"'01/02/2024' in column 'v' on line 2.*date_order"):
        fit(table)
    np.testing.assert_array_equal(fit(table, date_order="dmy").transform(table), expected)
    settled = read("id,v,w\na,01/02/2024,31/01/2024\nb,03/04/2024,31/01/2024\n")
    np.testing.assert_array_equal(fit(settled).transform(settled), expected)
    with pytest.raises(InputError, match="start or end with the year"):
        fit(column(["24/01/31", "24/02/02", "24/03/15"]))


def test_prediction_keeps_the_date_order_of_training(column, fit):
    fitted = fit(column(["01/31/2024", "06/15/2024"]))
    features = fitted.transform(column(["02/03/2024", "2024-02-03", "45325"]))
    assert (features == features[0]).all()
    with pytest.raises(InputError, match="day or the month first"):
        fitted.transform(column(["02/03/2024", "31/01/2024"]))


def test_new_rows_may_settle_or_name_their_own_date_order(column, fit):
    dates = ["2024-02-03", "2024-01-31"]
    from_iso, from_us = fit(column(dates)), fit(column(["02/03/2024", "01/31/2024"]))
    resaved = column(["03/02/2024", "31/01/2024"])
    assert (from_iso.transform(resaved) == from_iso.transform(column(dates))).all()
    resaved.date_order = "dmy"
    assert (from_us.transform(resaved) == from_us.transform(column(dates))).all()
