import numpy as np
import pytest
from flwr.clientapp import ClientApp

from flwr_vfl import Job, train
from flwr_vfl.simulation.runtimes.local import LocalGrid
from simulations.speed import full_batch
from simulations.speed.__main__ import main
from simulations.speed.pooled import pooled
from simulations.speed.product import undefended
from simulations.speed.workload import Workload


@pytest.fixture
def folder(digits, tmp_path):
    digits["labels"].rename(columns={"digit": "label"}).to_csv(tmp_path / "labels.csv", index=False)
    for name, (ids, images) in digits["parties"].items():
        np.savez(tmp_path / f"{name}.npz", id=ids[::-1], x=images[::-1])
    return tmp_path


@pytest.mark.slow
def test_the_full_batch_protocol_learns_as_pooled_full_batch_training(folder, monkeypatch):
    monkeypatch.setattr(full_batch, "_LEARNING_RATE", 3e-3)
    workload, app = Workload.on(folder, 0.6, 0), ClientApp()
    full_batch.add_party_handlers(app, workload)
    readings = full_batch.full_batch(workload, LocalGrid(app, 4), 50)

    assert readings[-2].accuracy < 0.6 <= readings[-1].accuracy
    assert readings[-1].exchanges == 2 * (len(readings) - 1) + 1
    expected = [reading.accuracy for reading in pooled(workload, 50, 10_000)]
    assert [reading.accuracy for reading in readings] == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_our_exchanges_are_counted_as_a_finished_training_counts_them(folder, quick):
    workload = Workload.on(folder, 0.3, 0)
    _, reached = undefended(workload, Job.parse(workload.keys(folder / "workload"), "the test"))
    whole = train(**workload.keys(folder / "whole", defense="none", rounds=1))

    assert reached.exchanges == whole["exchanges"]
    assert reached.accuracy == pytest.approx(whole["validation"]["accuracy"], abs=0.1)


@pytest.mark.slow
def test_a_goal_that_is_missed_gives_no_figure(folder, quick, capsys, monkeypatch):
    monkeypatch.setattr("simulations.speed.__main__._MOST_EPOCHS", 1)
    main([str(folder), "--only", "pooled", "batch", "--goal", "1.1", "--seeds", "0"])
    table = capsys.readouterr().out
    assert "| seconds to the goal in process | pooled | inf | inf | nan |" in table
    assert "CPU seconds per 1,000 batch steps" in table
