import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from flwr_vfl.evaluation import bootstrap
from flwr_vfl.evaluation.bootstrap import Bootstrap
from flwr_vfl.evaluation.statistics import Scored
from flwr_vfl.models.task import Task

TASKS = [
    Task("binary", 2, 0.3),
    Task("multiclass", 4),
    Task("regression", 1),
    Task("regression", 2),
]


def scored(task, rows=300, seed=0, shift=0.0):
    """Return rows of a fair model. Its scores are rounded, so that many are tied."""
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randn(rows, task.outputs, generator=generator).double().round(decimals=1)
    if task.is_regression:
        return Scored(task, scores, scores + torch.randn(scores.shape, generator=generator))
    scores[:, 0] += shift
    return Scored(task, scores, torch.multinomial(scores.softmax(1), 1, generator=generator)[:, 0])


def test_binary_statistics_agree_with_the_libraries():
    rows = scored(TASKS[0])
    truth, odds = rows.truth, rows.ranking
    chances = rows.scores.softmax(1)[:, 1].numpy()
    actual, claimed = calibration_curve(truth, chances, n_bins=10)
    sizes = np.bincount(np.searchsorted(np.linspace(0, 1, 11)[1:-1], chances))
    assert rows.statistics() == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, chances > 0.3),
            "auc": metrics.roc_auc_score(truth, odds),
            "pr_auc": metrics.average_precision_score(truth, odds),
            "ks": stats.ks_2samp(odds[truth == 0], odds[truth == 1]).statistic,
            "brier": metrics.brier_score_loss(truth, chances),
            "ece": np.average(abs(actual - claimed), weights=sizes[sizes > 0]),
            "log_loss": metrics.log_loss(truth, chances),
        }
    )


@pytest.mark.parametrize("task", TASKS)
def test_a_weight_counts_as_that_many_copies(task):
    rows, copies = scored(task), torch.arange(300) % 3 + 1
    weighted = Scored(task, rows.scores, rows.targets, copies / 2)
    repeated = rows[torch.arange(300).repeat_interleave(copies)]
    assert weighted.statistics() == pytest.approx(repeated.statistics())


@pytest.mark.parametrize("task", TASKS)
def test_a_resample_moves_each_statistic_as_repeating_its_rows_does(task):
    rows = scored(task)
    rows = Scored(task, rows.scores, rows.targets, torch.arange(300) % 3 + 0.5)
    resamples, whole = Bootstrap(task, rows.targets), rows.statistics()
    drawn = torch.arange(300).repeat_interleave(torch.tensor(resamples._counts[1]).long())
    deviations = resamples.deviations(rows)
    moved = {name: value + deviations[name][0] for name, value in whole.items()}
    assert moved == pytest.approx(rows[drawn].statistics())


def test_intervals_from_a_sample_are_as_wide_as_those_from_all_rows(monkeypatch):
    rows = scored(TASKS[0], 4000, shift=3)
    widths = []
    for most in (4000, 1200):
        monkeypatch.setattr(bootstrap, "_MOST_ROWS", most)
        found = Bootstrap(rows.task, rows.targets).intervals(rows, rows.statistics())
        widths.append({name: np.ptp(found[name]) for name in ("auc", "accuracy", "brier")})
    assert widths[1] == pytest.approx(widths[0], rel=0.2)
    accuracy = rows.statistics()["accuracy"]
    binomial = 2 * 1.96 * np.sqrt(accuracy * (1 - accuracy) / 4000)
    assert widths[0]["accuracy"] == pytest.approx(binomial, rel=0.15)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("count", [0, 1, 2, 3])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_few_rows_give_finite_figures_or_none(task, count):
    rows = scored(task)[torch.arange(count)]
    values = rows.statistics()
    intervals = Bootstrap(task, rows.targets).intervals(rows, values)
    assert bool(values) == (count > task.is_regression)
    assert all(low <= values[name] <= high < np.inf for name, (low, high) in intervals.items())
