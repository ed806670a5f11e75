"""Which rows to score `Preprocessor.check` refuses, and which it lets pass."""

import numpy as np
import pandas as pd
import pytest

from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.errors import InputError

RNG = np.random.default_rng(0)
SECONDS = RNG.lognormal(5, 0.8, 6000).round()
COLUMNS = {
    "seconds": SECONDS,
    "heavy tail": RNG.lognormal(0, 2, 6000),
    "signed": RNG.normal(size=6000),
    "mostly zero": SECONDS * (RNG.random(6000) < 0.3),
    "with a typo": np.r_[1e12, SECONDS[1:]],
}


def table_of(cells, **others):
    return read_table(pd.DataFrame({"id": range(len(cells)), "v": cells, **others}), ReadOptions())


@pytest.fixture
def check(fit):
    """Fit to `cells`, check `later`, and return its notes."""

    def check(cells, later):
        fit(table_of(cells)).check(table := table_of(later))
        return table.notes

    return check


@pytest.mark.parametrize("name", ["seconds", "signed", "mostly zero", "with a typo"])
@pytest.mark.parametrize("factor", [1000, 0.001])
def test_a_change_of_unit_is_refused_by_name(check, name, factor):
    with pytest.raises(InputError, match=r"column 'v' on row \d+ is far outside"):
        check(COLUMNS[name][:3000], factor * COLUMNS[name][3000:3060])


@pytest.mark.parametrize("name", COLUMNS)
def test_honest_tails_and_mild_drift_pass(check, name):
    cells, later = COLUMNS[name][:3000], COLUMNS[name][3000:]
    for rows in (later, np.sort(later)[-30:], np.sort(later)[:30], 1.5 * later + cells[1:].std()):
        assert all("far outside" in note for note in check(cells, rows))


def test_time_may_move_on(check):
    days = pd.date_range("2024-01-01", periods=60)
    assert not check(days, days + pd.Timedelta(days=900))
    assert not check([2022, 2023, 2024] * 20, [2030] * 50)


@pytest.mark.parametrize(("odd", "honest"), [(1, 0), (5, 0), (20, 30)])
def test_a_few_far_rows_get_a_note(check, odd, honest):
    (note,) = check(SECONDS, [9e6] * odd + [100] * honest)
    assert note.startswith("'9000000' in column 'v' on row 1 is far outside")


def test_codes_and_words_that_training_knew_pass(check):
    cells = [*map(str, SECONDS[:500]), *["-9999", "refused", ""] * 20]
    for known in ("-9999", "refused", ""):
        assert not check(cells, [known] * 50 + ["100"])


@pytest.mark.parametrize(
    ("cells", "later"),
    [
        (SECONDS, [f"0:{second}:00" for second in range(10, 60)]),
        (SECONDS, [None] * 50),
        ([f"{value} bhp" for value in SECONDS], [f"{value} kW" for value in SECONDS[:50]]),
        (["yes", "no", ""] * 20, ["ja", "nein", ""] * 20),
        (pd.date_range("2024-01-01", periods=60), [f"{day} Mai 2024" for day in range(1, 30)]),
        (["M", "W"] * 20, ["male", "female"] * 20),
        (["a|b", "b|c|d", "a", "a|d", "c|b|a"] * 9, ["a/b", "b/c/d"] * 20),
    ],
    ids=["durations", "emptied", "unit", "booleans", "dates", "categories", "tags"],
)
def test_a_column_that_has_become_unreadable_is_refused_by_name(check, cells, later):
    with pytest.raises(InputError, match=r"in column 'v' on row 1 is (not|a value)"):
        check(cells, later)


def test_a_new_month_and_new_merchants_pass_with_a_note(check):
    assert "'june'" in check(["april", "may"] * 20, ["june"] * 50)[0]
    merchants = [f"M{number}" for number in range(400)]
    assert "'M300'" in check(merchants[:300] * 2, merchants[300:])[0]


def test_arrays_and_images_are_checked_too(fit):
    matrix, images = RNG.normal(size=(200, 3)), RNG.integers(256, size=(40, 4, 4)).astype("u1")
    for array, changed, name in (
        (matrix, matrix * [1, 1000, 1], r"x\[1\]"),
        (images, images / 255, "image"),
        (images / 255, images, "image"),
    ):
        fitted = fit(table := read_table(array, ReadOptions()))
        fitted.check(table)
        assert not table.notes
        with pytest.raises(InputError, match=f"{name} on row"):
            fitted.check(read_table(changed, ReadOptions()))


def test_a_fit_of_the_first_layout_is_checked_by_its_range(first_layout):
    first_layout.check(table := table_of([5, 20, -9999, None] * 20, w="c1"))
    assert not table.notes
    for changed in ([5000, 9000], [0.005, 0.009], ["five", "nine"]):
        with pytest.raises(InputError, match="column 'v'"):
            first_layout.check(table_of(changed * 20, w="c1"))
