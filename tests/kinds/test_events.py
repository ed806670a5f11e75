import numpy as np
import pandas as pd
import pytest

from flwr_vfl import Party
from flwr_vfl.clients.dataset import Dataset
from flwr_vfl.errors import InputError

KEYS = {"time": "when", "until": "2025-06-01"}


def random_log(count=3000, days=200):
    rng = np.random.default_rng(0)
    seconds = pd.to_timedelta(rng.integers(0, days * 86400, count), unit="s")
    return pd.DataFrame(
        {
            "id": [f"c{n:03}" for n in rng.integers(0, 300, count)],
            "when": pd.Timestamp("2025-01-01") + seconds,
            "amount": rng.lognormal(3, 1, count).round(2),
            "shop": rng.choice(["food", "fuel", "toys"], count),
            "receipt": [f"R{n}" for n in range(count)],
        }
    )


def summary(table, preprocessor):
    return pd.DataFrame(preprocessor.source.plain(table).columns, index=table.ids)


def test_the_statistics_are_those_that_pandas_computes(fit, monkeypatch):
    monkeypatch.setattr("flwr_vfl.kinds.events._BLOCK", 700)
    log = random_log()
    table, fitted = fit(log, **KEYS)
    found = summary(table, fitted)
    log["age"] = (pd.Timestamp(KEYS["until"]) - log["when"]) / pd.Timedelta(days=1)
    past = log[log["age"] > 0].sort_values("when")
    by_id, month = past.groupby("id"), past[past["age"] <= 30]
    expected = {
        "when: days since the latest event": by_id["age"].min(),
        "when: days since the first event": by_id["age"].max(),
        "when: events, last 30 days": month.groupby("id").size(),
        "when: events, last 151 days": by_id.size(),
        "amount: sum, last 30 days": month.groupby("id")["amount"].sum(),
        "amount: mean, last 151 days": by_id["amount"].mean(),
        "amount: largest, last 151 days": by_id["amount"].max(),
        "amount: latest": by_id["amount"].last(),
        "shop: different values, last 151 days": by_id["shop"].nunique(),
        "shop: share of 'toys', last 151 days": (past["shop"] == "toys").groupby(past["id"]).mean(),
        "shop: count of 'fuel', last 30 days": month.query("shop == 'fuel'").groupby("id").size(),
    }
    assert list(found.index) == sorted(set(past["id"]))
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values.reindex(found.index).fillna(0), atol=1e-6)
    assert {column.name for column in fitted.layout} >= set(expected)
    assert not any("receipt" in column.name for column in fitted.layout)


def test_nothing_at_or_after_the_cut_off_has_any_effect(fit, tmp_path):
    log = random_log()
    past = log[log["when"] < KEYS["until"]]
    odd = {"id": ["c000", "new"], "when": pd.Timestamp(KEYS["until"]), "amount": "?!", "shop": "x"}
    results = []
    for frame in (past, pd.concat([pd.DataFrame(odd), log])):
        frame.to_csv(tmp_path / "log.csv", index=False)
        table, fitted = fit(tmp_path / "log.csv", **KEYS)
        results.append((list(table.ids), fitted.transform(table).tolist(), fitted.describe()))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    "spell",
    [
        lambda when: when.dt.strftime("%d/%m/%Y %H:%M:%S"),
        lambda when: (when + pd.Timedelta(hours=2)).dt.strftime("%Y-%m-%dT%H:%M:%S+02:00"),
        lambda when: (when - pd.Timestamp(0)) // pd.Timedelta(seconds=1),
        lambda when: (when - pd.Timestamp(0)) // pd.Timedelta(milliseconds=1),
    ],
)
def test_the_spelling_of_times_and_ids_and_the_order_do_not_matter(fit, read, spell):
    table, fitted = fit(log := random_log(500), **KEYS)
    ids = log["id"].where(log.index % 2 == 0, log["id"].str.upper())
    other = read(log.assign(when=spell(log["when"]), id=ids)[::-1], **KEYS, normalize_ids=True)
    np.testing.assert_allclose(fitted.transform(other), fitted.transform(table), atol=1e-5)


def test_a_prediction_counts_back_from_its_latest_event_and_no_further_than_training(fit, read):
    log = random_log().assign(when=lambda log: log["when"].dt.floor("D"))
    table, fitted = fit(log, **KEYS)
    past = log[log["when"] < KEYS["until"]]
    later = past.assign(when=past["when"] + pd.Timedelta(days=400))
    assert np.array_equal(fitted.transform(read(later, time="when")), fitted.transform(table))
    longer = summary(read(pd.concat([past, later]), time="when"), fitted)
    same = [name for name in longer if "first event" not in name]
    assert longer[same].equals(summary(table, fitted)[same])


def test_a_rows_features_do_not_depend_on_the_other_rows(fit):
    table, fitted = fit(random_log(), **KEYS)
    for rows in ([], [7], [9, 2, 9]):
        fitted.check(table.take(rows))
        assert np.array_equal(fitted.transform(table.take(rows)), fitted.transform(table)[rows])


def test_only_training_rows_shape_the_summary(fit):
    log = random_log()
    changed = log.copy()
    changed.loc[log["id"] >= "c200", ["shop", "when"]] = "other", pd.Timestamp("2020-01-01")
    first, second = (fit(own, np.arange(150), **KEYS)[1].state() for own in (log, changed))
    assert first == second


def test_each_data_set_has_its_own_cut_off():
    data = dict.fromkeys(("train", "new"), log := random_log())

    def events(name, until):
        party = Party(data=data, time="when", until=until)
        return len(Dataset("shop", party, name).table.events.order)

    assert events("train", "2025-03-01") == (log["when"] < "2025-03-01").sum()
    assert events("new", "2025-03-01") == len(log)
    assert events("new", {"new": "2025-02-01"}) == (log["when"] < "2025-02-01").sum()


def test_a_logs_notes_are_joined_and_its_other_dates_left_out(fit):
    log = random_log(400)
    notes = [f"caller {n} asks about the {shop} bill" for n, shop in enumerate(log["shop"])]
    table, fitted = fit(
        log.assign(note=notes, refunded=log["when"] + pd.Timedelta(days=99)), **KEYS
    )
    assert [c.name for c in fitted.layout if c.is_vector] == ["note: text, last 151 days"]
    assert not any("refunded" in column.name for column in fitted.layout)
    assert any("'refunded' is left out" in note for note in table.notes)


def test_a_log_of_nothing_but_times_and_times_that_are_none(fit):
    log = random_log(400)[["id", "when"]].astype(str)
    log.loc[:9, "when"] = ""
    table, fitted = fit(log, **KEYS)
    assert {column.name.partition(":")[0] for column in fitted.layout} == {"when"}
    assert "nor are 9 more cells. Events without a time are left out" in table.notes[0]
    with pytest.raises(InputError, match="is not a date"):
        fit(log.assign(when=202501311405 + log.index), **KEYS)


def test_a_change_of_unit_is_refused(fit, read):
    fitted = fit(log := random_log(), **KEYS)[1]
    with pytest.raises(InputError, match=r"'amount'.* far outside"):
        fitted.check(read(log.assign(amount=log["amount"] * 1000), time="when"))


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({}, "duplicate id .* set 'time' to 'when'"),
        ({"time": "when"}, "needs a cut-off.* Set 'until'"),
        ({"time": "whn", "until": "2025-06-01"}, "Did you mean 'when'"),
        ({"time": "amount", "until": "2025-06-01"}, "'amount' on row 1 is not a date"),
        ({"time": "when", "until": "soon"}, "'soon' is not a date"),
        ({"time": "when", "until": "01/06/2025"}, "could be two"),
        ({"time": "when", "until": "2001-01-01"}, "no event is before"),
        (KEYS | {"max_rows": 99}, "more than 99 rows"),
    ],
)
def test_a_mistake_gets_advice(fit, keys, advice):
    with pytest.raises(InputError, match=advice):
        fit(random_log(100), **keys)
