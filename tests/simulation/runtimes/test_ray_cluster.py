"""Runs on a cluster of two nodes that was there before."""

import socket
import sys
import time
from pathlib import Path

import pytest
import ray

from flwr_vfl import VflError, predict, train
from flwr_vfl.cli import main
from flwr_vfl.simulation.runtimes.ray_cluster import ray_cluster
from flwr_vfl.store import storage
from simulations.grid import RayTasks, run_grid
from tests.federations import tables, write
from tests.simulation.runtimes import probes

pytestmark = pytest.mark.slow


def test_a_scorecard_trains_on_both_nodes_with_the_command_lines_gpu_shares(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    keys = write(tables(rows=100), tmp_path)
    hook = f'{{use="{probes.hook(tmp_path)["use"]}", settings={{folder="."}}}}'
    arguments = f"""train --labels labels.csv --target y --party a.csv --party b.csv --party c.csv
        --out model --scorecard --seed 0 --device cpu --runtime ray --set ray_address={cluster}
        --party-gpus 0.25 --server-gpus 0.5"""
    with pytest.raises(SystemExit) as status:
        main([*arguments.split(), "--set", f"party.hooks=[{hook}]"])

    assert status.value.code == 0
    train(**keys, out="local", scorecard=True, seed=0, device="cpu")
    parties = {name: {"data": file, "hooks": []} for name, file in keys["parties"].items()}
    here, there = (predict(out, parties, certify=True, explain=True) for out in ("local", "model"))
    assert there.equals(here)
    actors = probes.actors(tmp_path)
    assert len({actor["node"] for actor in actors}) == 2
    for actor in actors:
        assert actor["assigned"] == {"CPU": 1, "GPU": 0.25}
        assert actor["environment"]["CUDA_VISIBLE_DEVICES"] == "0"
        assert actor["bookings"] == [{"0": {"GPU": 0.5}}]
    with ray_cluster(cluster):
        assert [node["Alive"] for node in ray.nodes()] == [True, True]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_nodes_that_share_no_disk_are_refused(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", cluster)
    # One path, and another folder for each node: just as with disks of their own.
    out = Path("/proc/self/cwd/model")
    with pytest.raises(VflError, match=r"cannot see .*model.*a disk that all nodes share"):
        train(**tables(), out=out, runtime="ray")
    assert not list(tmp_path.iterdir())


def test_a_party_that_fits_on_no_node_is_refused(cluster, tmp_path):
    with pytest.raises(VflError, match=r"needs 2 CPU .* have 1 CPU, 1 GPU; 1 CPU, 1 GPU"):
        train(**tables(), out=tmp_path / "m", runtime="ray", ray_address=cluster, party_cpus=2)


def test_an_address_without_a_cluster_is_refused(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(VflError, match=f"No Ray cluster answers at {address}"):
            train(**tables(), out=tmp_path / "m", runtime="ray", ray_address=address)
        with pytest.raises(VflError, match="HOST:PORT"):
            train(**tables(), out=tmp_path / "m", runtime="ray", ray_address=f"ray://{address}")
    assert not list(tmp_path.iterdir())


def test_a_grid_runs_its_cells_side_by_side_and_keeps_them_when_one_fails(cluster, tmp_path):
    def meet(place, name):
        if name == "broken":
            raise ValueError("this cell fails")
        (place / name).touch()
        deadline = time.monotonic() + 300
        while len(list(place.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        resources = ray.get_runtime_context().get_assigned_resources()
        return {"met": sorted(path.name for path in place.iterdir()), "resources": resources}

    (place := tmp_path / "place").mkdir()
    cells = {name: (name,) for name in ("broken", "a", "b")}
    with pytest.raises(ValueError, match="this cell fails"):
        run_grid(meet, place, cells, tmp_path, RayTasks(gpus=0.5, address=cluster))

    for name in "ab":
        result = storage.load_json(tmp_path / f"{name}.json", "result")
        assert result == {"met": ["a", "b"], "resources": {"CPU": 1, "GPU": 0.5}}
    assert not (tmp_path / "broken.json").exists()
