"""Runs on a Ray that the product starts itself."""

import logging
import os
from pathlib import Path

import pytest
import ray
import torch
from ray._private import ray_constants

from flwr_vfl import VflError, train
from flwr_vfl.flower import telemetry
from flwr_vfl.simulation.runtimes.quiet import LOOPBACK, QUIET
from flwr_vfl.simulation.runtimes.ray_cluster import ray_cluster
from flwr_vfl.store import storage
from tests.federations import party_weights, tables
from tests.simulation.runtimes import probes

pytestmark = pytest.mark.slow


def test_local_and_ray_runs_agree_for_one_seed(tmp_path, caplog):
    keys = tables(rows=150) | {"seed": 0, "rounds": 2, "device": "cpu"}
    bottom = {"bottom": {"use": "mlp", "settings": {"dropout": 0.2}}}
    here = train(**keys, party=bottom, out=tmp_path / "local")
    watched = bottom | {"hooks": [probes.hook(tmp_path)]}
    # One actor, which all parties share.
    cpus = ray._private.utils.get_num_cpus()
    with caplog.at_level(logging.WARNING, "flwr"):
        there = train(**keys, party=watched, out=tmp_path / "ray", runtime="ray", party_cpus=cpus)

    for key in ("test", "validation", "parties", "exchanges"):
        assert there[key] == here[key]
    for name in keys["parties"]:
        weights = (party_weights(tmp_path / run, name) for run in ("local", "ray"))
        torch.testing.assert_close(*weights)
    head = "server/models/default/model.safetensors"
    torch.testing.assert_close(
        *(storage.load(tmp_path / run / head, "model")[1] for run in ("local", "ray"))
    )
    (actor,) = probes.actors(tmp_path)
    assert actor["address"] == "127.0.0.1"
    assert actor["environment"]["HOME"] == os.environ["HOME"]
    assert "deprecated" not in caplog.text
    assert not ray.is_initialized()


def test_ray_is_started_without_statistics_look_ups_or_an_outward_address(monkeypatch):
    seen = {}

    def init(address, **options):
        seen.update(os.environ, options=options, outward=ray_constants.ENABLE_RAY_CLUSTER)
        seen["address"] = address
        seen["knows_its_cloud"] = Path("~/ray_bootstrap_config.yaml").expanduser().exists()

    # With everything switched on, nothing real may start.
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    for name in QUIET | LOOPBACK:
        monkeypatch.delenv(name)
    before = dict(os.environ)

    with ray_cluster(None):
        assert Path(seen["HOME"]).exists(), "Ray's processes read it after init has returned"

    assert (seen["address"], seen["outward"], seen["knows_its_cloud"]) == ("local", False, True)
    assert seen["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    for variables in (seen, seen["options"]["runtime_env"]["env_vars"]):
        assert variables["RAY_USAGE_STATS_ENABLED"] == variables["FLWR_TELEMETRY_ENABLED"] == "0"
    assert dict(os.environ) == before
    assert ray_constants.ENABLE_RAY_CLUSTER


def test_telemetry_is_off_before_ray_starts_though_flower_was_imported_with_it_on(
    monkeypatch, tmp_path
):
    def init(address, **options):
        raise VflError(f"telemetry is {telemetry.FLWR_TELEMETRY_ENABLED}")

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(telemetry, "FLWR_TELEMETRY_ENABLED", "1")
    with pytest.raises(VflError, match="telemetry is 0"):
        train(**tables(), out=tmp_path / "model", runtime="ray")
