"""The apps in ``strategies/`` and ``clients/``, on a grid in this process."""

import importlib
import re
import tomllib
from pathlib import Path

import pytest
import torch
from flwr.app import Context, RecordDict

from flwr_vfl import Party, predict, train
from flwr_vfl.attacks import Scale
from flwr_vfl.simulation.runtimes.local import LocalGrid
from flwr_vfl.testing import check_hook, fit_hooks, planted_embeddings, run_hooks
from tests.federations import party_weights

ROOT = Path(__file__).parents[1]
APPS = (
    "strategies/composed_rvfr",
    "strategies/own_defense",
    "clients/orthogonal",
    "clients/mixed_data",
)


def load(folder, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / folder)
    app = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    return importlib.import_module(app["components"]["serverapp"].partition(":")[0])


def run(folder, out, monkeypatch):
    module, config = load(folder, monkeypatch), {"out": str(out), "rounds": 2, "seed": 0}
    context = Context(0, 0, {}, RecordDict(), config)

    def client(message, node):
        return module.client(
            message, Context(0, node.node_id, node.node_config, node.state, config)
        )

    module.server(LocalGrid(client, 4), context)


@pytest.mark.parametrize("folder", APPS)
def test_an_app_imports_only_public_names(folder):
    (source,) = (ROOT / folder).glob("*.py")
    imported = set(re.findall(r"from (flwr_vfl\S*) import", source.read_text()))
    assert imported <= {"flwr_vfl", "flwr_vfl.attacks", "flwr_vfl.defenses", "flwr_vfl.privacy"}


@pytest.mark.slow
def test_the_composed_stages_give_the_default_model(digits, tmp_path, monkeypatch, quick):
    run(APPS[0], tmp_path / "composed", monkeypatch)
    train(**digits, out=tmp_path / "default", rounds=2, seed=0)
    for keys in ({}, {"certify": True, "rows": digits["labels"][["id"]][:30]}):
        composed, default = (
            predict(tmp_path / name, digits["parties"], **keys) for name in ("composed", "default")
        )
        assert composed.equals(default)


def test_the_own_defence_keeps_the_rules_and_names_a_crude_liar(monkeypatch):
    hook = load(APPS[1], monkeypatch).NormLimit()
    check_hook(hook)
    blocks, targets = planted_embeddings()
    fit_hooks([hook], blocks, targets)
    *_, context = run_hooks([hook], blocks | {"b": 10 * blocks["b"]})
    assert context.suspects.float().mean(0).tolist() == pytest.approx([0, 1, 0, 0], abs=0.02)


@pytest.mark.slow
def test_the_own_defence_trains_and_is_loaded_with_its_model(digits, tmp_path, monkeypatch, quick):
    run(APPS[1], tmp_path, monkeypatch)
    liar = Party(data=digits["parties"]["ne"], hooks=[Scale(factor=100)])
    assert (predict(tmp_path, digits["parties"] | {"ne": liar})["suspects"] == "ne").mean() > 0.95


@pytest.mark.slow
def test_the_orthogonal_client_learns_and_keeps_its_rotation(digits, tmp_path, monkeypatch):
    run(APPS[2], tmp_path, monkeypatch)
    scored = predict(tmp_path, digits["parties"])
    assert (scored["prediction"] == digits["labels"]["digit"].astype(str)).mean() > 0.85
    squares = [w for w in party_weights(tmp_path, "ne").values() if w.shape == (16, 16)]
    assert any(torch.allclose(w @ w.T, torch.eye(16), atol=1e-5) for w in squares)
