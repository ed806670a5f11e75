"""A real ``flwr run .`` of the repository's own app."""

import json
import subprocess
import time
from pathlib import Path

import pytest
import tomli_w
from flwr.app import Context, RecordDict

from clients.simulated import app as client_app
from flwr_vfl import VflError, predict
from flwr_vfl.simulation.runtimes.local import LocalGrid
from strategies.simulated import app as server_app
from tests.drop_in import write_drop_in
from tests.federations import tables, write
from tests.simulation.runtimes import probes
from tests.simulation.runtimes.superlink import simulating_superlink

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
PATIENCE = 600


@pytest.fixture(scope="module")
def flwr_run(quiet_environment, tmp_path_factory):
    """Return a function that runs the app on a SuperLink of its own, and returns how it ended."""
    environment = {k: v for k, v in quiet_environment.items() if k != "CUDA_VISIBLE_DEVICES"}
    environment["PYTHONPATH"] = str(ROOT)

    def flwr(*arguments):
        command = ["flwr", *arguments, "--format", "json"]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        return json.loads(done.stdout)

    def run(config, federation, app="."):
        options = " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())
        config = ["--run-config", options] if options else []
        started = flwr("run", app, *config, "--federation-config", federation)
        assert started["success"], started
        run_id, deadline = str(started["run-id"]), time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            # The stream ends with the run, and pytest shows it if the test fails.
            subprocess.run(["flwr", "log", run_id, "--stream"], env=environment, timeout=PATIENCE)
            (found,) = flwr("list", "--run-id", run_id)["runs"]
            if found["status"].startswith("finished"):
                return found["status"], found["status-details"]
        pytest.fail("The run did not end.")

    run.folder = tmp_path_factory.mktemp("flwr")
    with simulating_superlink(environment, run.folder) as environment:
        yield run


def test_flwr_run_trains_a_job_with_gpu_shares(flwr_run, tmp_path):
    keys = write(tables(rows=150), tmp_path)
    job = {
        "labels": "labels.csv",
        "target": "y",
        "out": "model",
        "parties": {name: f"{name}.csv" for name in keys["parties"]},
        "party": {"hooks": [probes.hook(tmp_path)]},
    }
    (tmp_path / "job.toml").write_text(tomli_w.dumps(job))
    config = {"job": str(tmp_path / "job.toml"), "rounds": 2, "seed": 0, "device": "cpu"}
    federation = "num-supernodes=3 init-args-num-cpus=1 init-args-num-gpus=1"
    federation += " client-resources-num-cpus=1 client-resources-num-gpus=0.25"

    assert flwr_run(config | {"server-gpus": 0.5}, federation)[0] == "finished:completed"

    metrics = json.loads((tmp_path / "model" / "metrics.json").read_text())
    assert metrics["defense"] == "rvfr"
    assert metrics["test"]["auc"] > 0.9
    (actor,) = probes.actors(tmp_path)
    assert actor["assigned"] == {"CPU": 1, "GPU": 0.25}
    assert actor["bookings"] == [{"0": {"GPU": 0.5}}]
    parties = {name: {"data": file, "hooks": []} for name, file in keys["parties"].items()}
    assert len(predict(tmp_path / "model", parties)) == 150


def test_without_a_job_the_apps_train_the_digits_on_as_many_nodes_as_there_are(
    tmp_path, monkeypatch, quick, capsys
):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path))
    config = {"job": "", "rounds": 1, "defense": "none"}
    server_app(LocalGrid(client_app, 2), Context(0, 0, {}, RecordDict(), config))

    metrics = json.loads((tmp_path / "vfl" / "0" / "metrics.json").read_text())
    assert list(metrics["parties"]) == ["strip-1", "strip-2"]
    assert f"The model is in {tmp_path / 'vfl' / '0'}" in capsys.readouterr().out


def test_too_few_nodes_for_the_job_are_refused(tmp_path):
    job = {"labels": "y.csv", "target": "y", "out": "m", "parties": dict.fromkeys("abc", "x.csv")}
    (path := tmp_path / "job.toml").write_text(tomli_w.dumps(job))
    with pytest.raises(VflError, match="num-supernodes=3"):
        server_app(LocalGrid(client_app, 2), Context(0, 0, {}, RecordDict(), {"job": str(path)}))


def test_an_existing_flower_app_trains_with_the_drop_in(flwr_run, tmp_path):
    write_drop_in(tmp_path, flwr_run.folder)
    federation = "num-supernodes=3 init-args-num-cpus=1 client-resources-num-cpus=1"
    assert flwr_run({}, federation, tmp_path)[0] == "finished:completed"
    assert (flwr_run.folder / "averaged.txt").read_text() == "[1.0]"
    assert len((flwr_run.folder / "scored.csv").read_text().splitlines()) == 151
    metrics = flwr_run.folder / "server-store/models/default/metrics.json"
    assert json.loads(metrics.read_text())["test"]["auc"] > 0.9


def test_the_example_with_text_images_and_a_log_outvotes_its_liar(flwr_run, tmp_path):
    federation = "num-supernodes=3 init-args-num-cpus=1 client-resources-num-cpus=1"
    config = {"out": str(tmp_path), "seed": 0}
    assert flwr_run(config, federation, "clients/mixed_data")[0] == "finished:completed"
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["test"]["accuracy"] > 0.9
    suspected = {name: party["suspected"] for name, party in metrics["parties"].items()}
    assert suspected == pytest.approx({"camera": 1, "desk": 0, "sensor": 0}, abs=0.15)
