import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from flwr_vfl import predict, train
from flwr_vfl.cli.summary import print_summary
from flwr_vfl.evaluation.diagnostics import ranks_rows
from flwr_vfl.evaluation.statistics import Scored
from flwr_vfl.models.task import Task


def test_a_rare_class_has_a_probability_and_a_line_of_its_own(tmp_path, capsys):
    rng = np.random.default_rng(0)
    bank = pd.DataFrame({"id": range(3000), "x": rng.normal(size=3000)})
    z = bank["x"] + rng.normal(size=3000)
    y = np.where(z > 2.5, "fraud", np.where(z > 0, "late", "good"))
    labels = bank[["id"]].assign(y=y)[:2000]
    metrics = train(
        labels=labels, target="y", parties={"bank": bank}, out=tmp_path, seed=0, scorecard=True
    )
    scored = predict(tmp_path, {"bank": bank[2000:]})
    chances = scored[["probability_fraud", "probability_good", "probability_late"]]
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    np.testing.assert_allclose(chances.max(axis=1), scored.probability)
    auc = roc_auc_score(y[2000:] == "fraud", scored.probability_fraud)
    assert auc > 0.85
    assert metrics["by_class"][0]["class"] == "fraud"
    assert metrics["by_class"][0]["auc"] == pytest.approx(auc, abs=0.1)
    print_summary(metrics)
    assert capsys.readouterr().out.count("The rare class 'fraud'") == 1


def test_scores_rank_a_heavy_tail_and_noise_does_not():
    generator, task = torch.Generator().manual_seed(0), Task("regression", 1)
    x, noise, *others = torch.randn(102, 300, 1, generator=generator)
    targets = (x + 2 * noise).exp()
    assert ranks_rows(Scored(task, x, targets))
    assert not ranks_rows(Scored(task, 0 * x, targets))
    assert sum(ranks_rows(Scored(task, other, targets)) for other in others) <= 2
