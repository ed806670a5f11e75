import numpy as np
import pytest
import torch

from flwr_vfl import train
from flwr_vfl.data.labels.reading import read_labels
from flwr_vfl.protocol.envelope import verify
from flwr_vfl.simulation.job import secret_of, strategy_of
from flwr_vfl.strategies.rows import JobRows
from tests.federations import grid_of, make_job, record, tables

EPSILON = 1.0
WARNING = "Parties can infer the training labels"


def rows_of(job, secret=None):
    return JobRows(read_labels(job.labels, job), job, secret or secret_of(job, "server"))


def run(keys, out, monkeypatch, **settings):
    """Return every byte that crossed, in order, and the final head."""
    # A model's id is drawn at random, whatever the labels are.
    monkeypatch.setattr("secrets.token_hex", lambda size: "ab" * size)
    job = make_job(keys, out, early_stopping=1, **settings)
    crossed = record(grid := grid_of(job))
    strategy = strategy_of(job)
    strategy.settings = strategy.settings.simulated(encrypts=False)
    result = strategy.start(grid, num_rounds=6)
    contents = (verify(message.content) for message in crossed)
    sent = [(header, {k: a.data for k, a in arrays.items()}) for header, arrays in contents]
    return sent, torch.cat([v.flatten() for v in result.arrays.to_torch_state_dict().values()])


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize(
    ("defense", "schedule", "classes"),
    [("rvfr", "epoch", 2), ("none", "epoch", 3), ("none", "batch", 2), ("none", "one-shot", 2)],
)
@pytest.mark.slow
def test_label_files_with_the_same_flipped_labels_give_the_same_messages(
    tmp_path, monkeypatch, defense, schedule, classes
):
    keys = tables(parties="ab", classes=classes)
    settings = {"defense": defense, "schedule": schedule, "label_epsilon": EPSILON}
    flipped = rows_of(make_job(keys, tmp_path, **settings)).training_targets.numpy()
    # Flipping twice equals flipping once, so the flipped labels are such a second file.
    other = keys | {"labels": keys["labels"].assign(y=flipped)}
    assert (flipped != keys["labels"]["y"]).mean() > 0.2
    first, head = run(keys, tmp_path / "first", monkeypatch, **settings)
    second, other_head = run(other, tmp_path / "second", monkeypatch, **settings)
    assert first == second
    assert not torch.allclose(head, other_head)


@pytest.mark.usefixtures("quick")
@pytest.mark.slow
def test_without_protection_the_messages_depend_on_the_true_labels(tmp_path, monkeypatch):
    keys = tables(parties="a")
    other = keys | {"labels": keys["labels"].assign(y=np.roll(keys["labels"]["y"], 1))}
    first, again, second = (
        run(labels, tmp_path / str(number), monkeypatch, defense="none")[0]
        for number, labels in enumerate((keys, keys, other))
    )
    assert first == again != second


def test_flips_follow_the_stored_secret_and_the_id_alone(tmp_path):
    keys = tables(rows=3000, parties="a")
    job = make_job(keys, tmp_path, label_epsilon=EPSILON)
    rows = rows_of(job)
    assert float((rows.training_targets == rows.targets).double().mean()) == pytest.approx(
        0.731, abs=0.03
    )
    fewer = {"labels": keys["labels"][::-2], "model": "again", "defense": "none"}
    assert torch.equal(
        rows_of(job.model_copy(update=fewer)).training_targets, rows.training_targets[1::2]
    )
    assert not torch.equal(rows_of(job, bytes(32)).training_targets, rows.training_targets)


@pytest.mark.slow
def test_the_final_head_learns_the_true_labels(tmp_path):
    keys = tables(rows=800, parties="ab")
    metrics = train(**keys, out=tmp_path, label_epsilon=EPSILON, defense="none", rounds=3, seed=0)
    assert metrics["test"]["accuracy"] > 0.9
    assert not any(WARNING in note for note in metrics["notes"])


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("keys", [{}, {"gradient_epsilon": "off"}, {"schedule": "epoch"}])
def test_an_unprotected_training_says_so(tmp_path, keys):
    metrics = train(**tables(parties="a"), out=tmp_path, defense="none", rounds=1, **keys)
    assert sum(WARNING in note for note in metrics["notes"]) == len(keys)
    assert metrics["privacy"]["gradient_epsilon"] == (None if keys else 3)


def test_a_regression_trains_the_parties_on_noisy_halves_of_its_target(tmp_path):
    keys = tables(2000, "a")
    keys["labels"]["y"] = keys["parties"]["a"]["x0"]
    rows = rows_of(make_job(keys, tmp_path, label_epsilon=1))
    assert len(rows.training_targets.unique()) == 2
    agreeing = (rows.training_targets > 0) == (rows.targets > rows.targets.median())
    assert 0.66 < agreeing.float().mean() < 0.74


def test_two_trainings_in_one_store_do_not_give_away_each_others_true_labels(tmp_path):
    keys = tables(2000, "a")
    first = rows_of(make_job(keys, tmp_path, label_epsilon=EPSILON))
    renamed = {"labels": keys["labels"].assign(y=1 - keys["labels"]["y"])}
    others = [
        make_job(keys, tmp_path, label_epsilon=EPSILON, positive="0"),
        make_job(keys | renamed, tmp_path, label_epsilon=EPSILON, dataset="later"),
    ]
    for other in others:
        differs = first.training_targets != rows_of(other).training_targets
        assert (first.training_targets == first.targets)[differs].float().mean() < 0.95
