"""Parts that need a later Flower say so, and the rest does without it."""

import sys
from types import SimpleNamespace

import pytest

from flwr_vfl import VflError, flower, train
from flwr_vfl.cli import main
from flwr_vfl.clients.settings import Party
from flwr_vfl.deployment.requirements import party_requirements
from tests.federations import tables, write


def status_of(*arguments):
    with pytest.raises(SystemExit) as caught:
        main([str(argument) for argument in arguments])
    return caught.value.code


@pytest.mark.parametrize(
    ("installed", "arguments", "needed"),
    [
        ("1.21.0", ["run", "absent"], "1.29 or newer"),
        ("1.41.2", ["serve", "absent.toml"], "1.42.x"),
        ("1.43.0.dev20270101", ["serve", "absent.toml"], "1.42.x"),
    ],
)
def test_a_command_names_the_flower_it_needs(monkeypatch, capsys, installed, arguments, needed):
    monkeypatch.setattr(flower, "INSTALLED", installed)
    assert status_of(*arguments) == 2
    expected = f"Flower {needed} is needed for flwr-vfl {arguments[0]}, and {installed} is"
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize(
    ("installed", "expected"),
    [("1.28.9", False), ("1.29.0", True), ("1.100.0", True), ("2.0", True)],
)
def test_versions_are_compared_as_numbers(monkeypatch, installed, expected):
    monkeypatch.setattr(flower, "INSTALLED", installed)
    assert flower.supports("flwr-vfl run") == expected


def test_ray_is_refused_before_it_starts(monkeypatch, tmp_path):
    monkeypatch.setattr(flower, "INSTALLED", "1.21.0")
    monkeypatch.setattr("flwr_vfl.simulation.runtimes.ray_simulation.ray_cluster", None)
    with pytest.raises(VflError, match=r"1\.29 or newer is needed for the Ray runtime"):
        train(**tables(), out=tmp_path / "model", runtime="ray")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(("installed", "warned"), [("1.29.0", True), ("1.42.0", False)])
def test_new_writes_a_deployment_on_any_flower(monkeypatch, capsys, tmp_path, installed, warned):
    monkeypatch.setattr(flower, "INSTALLED", installed)
    keys = write(tables(20, ["a"]), tmp_path)
    job = ["--labels", keys["labels"], "--target", "y", "--party", keys["parties"]["a"]]
    assert status_of("new", *job, "--out", tmp_path / "out") == 0
    assert (tmp_path / "out" / "app" / "client_app.py").exists()
    assert ("Flower 1.42 or newer is needed" in capsys.readouterr().out) == warned


def test_the_endpoint_names_the_libraries_that_an_old_flower_lacks(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    monkeypatch.setenv("FLWR_VFL_TOKEN", "token")
    assert status_of("endpoint", "absent", "--party", "absent.csv") == 2
    assert "pip install fastapi" in " ".join(capsys.readouterr().err.split())


def test_a_grid_that_lists_only_ids():
    grid = SimpleNamespace(get_node_ids=lambda: iter([7, 3]))
    assert flower.node_start_times(grid) == {7: "", 3: ""}


def test_a_missing_ray_or_run_simulation_is_named(monkeypatch):
    monkeypatch.setattr(flower, "INSTALLED", "1.50.0")
    monkeypatch.setattr(flower, "find_spec", lambda name: name)
    monkeypatch.setitem(sys.modules, "flwr.simulation", None)
    with pytest.raises(VflError, match=r"1\.50\.0 no longer has run_simulation.*flwr run"):
        flower.ray_simulation()
    monkeypatch.setattr(flower, "find_spec", lambda name: None)
    with pytest.raises(VflError, match=r"needs Ray.*flwr\[simulation\]"):
        flower.ray_simulation()


@pytest.mark.parametrize(
    ("installed", "pinned"), [("1.21.0", "1.42.*"), ("1.42.3", "1.42.3"), ("1.43.0", "1.42.*")]
)
def test_a_party_is_pinned_to_a_flower_that_serves(monkeypatch, installed, pinned):
    monkeypatch.setattr(flower, "INSTALLED", installed)
    assert f"\nflwr=={pinned}\n" in party_requirements(Party(data="a.csv"))
