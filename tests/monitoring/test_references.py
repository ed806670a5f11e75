import numpy as np
import pytest
from scipy.stats import chi2, entropy

from flwr_vfl.monitoring.references import (
    ColumnReference,
    PartyReference,
    load_references,
    save_references,
)
from flwr_vfl.monitoring.stability import MIN_ROWS, Histograms, limit, psi
from flwr_vfl.monitoring.window import WINDOW_ROWS, Window

MIXING = np.random.default_rng(0).normal(size=(4, 16))
NAMES = ["age", "age", "job", "job", "job"]

BOTTOMS = {
    "network": lambda x: np.tanh(x @ MIXING / 2),
    "heavy tails": lambda x: np.exp(x @ MIXING),
    "scorecard": lambda x: np.round(2 * x[:, :1] + x[:, 1:2]).clip(-7, 8),
    "nearly constant": lambda x: (x[:, :1] > 2.5) * MIXING[0],
    "constant": lambda x: np.ones((len(x), 3)),
}


def fitted(bottom, rng, rows=5000):
    x = rng.normal(size=(rows, 4))
    targets = np.eye(2)[(2 * x[:, 0] + x[:, 1] + rng.normal(size=rows) > 0).astype(int)]
    return PartyReference.fit(bottom(x), targets, np.arange(rows) % 8 == 0, (rows, rows // 10))


def drifts(reference, embeddings, held=None):
    held = np.ones(len(embeddings), bool) if held is None else held
    return [s.kind for s in reference.compare(reference.tally(embeddings, held)) if s.is_drift]


def columns(rng, rows, age=0.0, gaps=0.1, jobs=(0.6, 0.3, 0.1)):
    missing = rng.random(rows) < gaps
    ages = np.where(missing, 0, rng.normal(age, size=rows))
    return np.column_stack([ages, missing, np.eye(3)[rng.choice(3, rows, p=jobs)]])


def test_the_index_is_the_symmetric_divergence():
    p, q = np.array([5e5, 3e5, 2e5]), np.array([2e5, 3e5, 5e5])
    assert psi(p[None], q[None])[0] == pytest.approx(entropy(p, q) + entropy(q, p), rel=1e-4)


def test_the_limit_is_a_quantile_of_the_sampling_noise():
    found = limit(np.array([9]), (1000, 250), np.zeros(1), 0)[0]
    assert found == pytest.approx(chi2.isf(1e-5, 9) * (1 / 1000 + 1 / 250), rel=0.03)


@pytest.mark.parametrize("bottom", BOTTOMS)
@pytest.mark.parametrize("trained_on", [300, 5000])
def test_honest_batches_of_any_size_raise_no_alarm(bottom, trained_on):
    rng = np.random.default_rng(1)
    reference = fitted(BOTTOMS[bottom], rng, trained_on)
    for rows in [0, 1, 30, MIN_ROWS, 500, 2000] * 15 + [30_000]:
        embeddings = BOTTOMS[bottom](rng.normal(size=(rows, 4)))
        assert not drifts(reference, embeddings, rng.random(rows) > 1 / 11)


@pytest.mark.parametrize(("bottom", "column"), [("network", 0), ("network", 3), ("scorecard", 0)])
def test_half_a_deviation_is_caught_unless_the_batch_is_too_small(bottom, column):
    rng = np.random.default_rng(2)
    reference, x = fitted(BOTTOMS[bottom], rng), rng.normal(size=(2000, 4))
    assert drifts(reference, BOTTOMS[bottom](x + np.eye(4)[column] / 2)) == ["scores"]
    assert not drifts(reference, BOTTOMS[bottom](x[: MIN_ROWS - 1] + 5))


def test_a_party_that_sends_its_mean_or_huge_numbers_has_drifted():
    reference = fitted(BOTTOMS["network"], np.random.default_rng(3))
    for row in (reference.centre, np.full(16, 1e308)):
        assert drifts(reference, np.tile(row, (500, 1))) == ["scores"]
    assert drifts(reference, np.full((500, 16), np.nan)) == ["missing"]


def test_only_more_missing_rows_are_drift():
    rng = np.random.default_rng(4)
    reference = fitted(BOTTOMS["network"], rng)
    embeddings = BOTTOMS["network"](rng.normal(size=(2000, 4)))
    assert drifts(reference, embeddings, rng.random(2000) > 0.3) == ["missing"]
    assert not drifts(reference, embeddings)


def test_a_bottom_that_overfits_has_not_drifted_on_new_rows():
    rng = np.random.default_rng(5)
    held_out, labels = np.arange(8000) >= 7000, rng.integers(2, size=10_000)
    margin = np.where(np.arange(10_000) < 7000, 1.5, 0.8)
    embeddings = (margin * (2 * labels - 1) + rng.normal(size=10_000))[:, None]
    reference = PartyReference.fit(embeddings[:8000], np.eye(2)[labels[:8000]], held_out, (1, 0))
    assert not drifts(reference, embeddings[8000:])
    assert drifts(reference, embeddings[8000:] + 1.5) == ["scores"]


def test_rounding_moves_no_common_value_into_another_bin():
    rng = np.random.default_rng(6)
    values = rng.integers(3, size=(3000, 1)).astype(float)
    histograms = Histograms.fit(values + 1e-7 * rng.normal(size=values.shape), np.zeros(3000, bool))
    assert (histograms.count(values + 3e-7) == histograms.counts).all()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"age": 0.5}, ["age"]),
        ({"gaps": 0.3}, ["age"]),
        ({"jobs": (0.4, 0.3, 0.3)}, ["job"]),
    ],
)
def test_the_column_that_moved_is_named(tmp_path, change, expected):
    rng = np.random.default_rng(7)
    save_references(tmp_path / "reference", {"own": ColumnReference.fit(columns(rng, 4000), NAMES)})
    reference = load_references(tmp_path / "reference")["own"]
    shifts = reference.compare(reference.tally(columns(rng, 2000, **change)))
    assert sorted(shift.column for shift in shifts) == ["age", "job"]
    assert [shift.column for shift in shifts if shift.is_drift] == expected


def test_a_window_of_single_rows_follows_the_latest():
    rng = np.random.default_rng(8)
    reference, window = ColumnReference.fit(columns(rng, 4000), NAMES), Window()
    assert reference.compare(window.total()) == []
    for age in (1.0, 0.0):
        for row in columns(rng, WINDOW_ROWS + 300, age):
            window.add(reference.tally(row[None]))
        worst = reference.compare(window.total())[0]
        assert worst.is_drift == bool(age)
        assert WINDOW_ROWS <= worst.rows < WINDOW_ROWS + 250
