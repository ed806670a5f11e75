"""``flwr-vfl models --promote`` and ``--roll-back``, on a store with several models."""

import shutil

import pytest

from flwr_vfl import Predictor, VflError
from flwr_vfl.prediction.endpoint.following import Follower
from flwr_vfl.prediction.predictor import GridPredictor
from flwr_vfl.prediction.stand_ins import Verdict
from flwr_vfl.simulation.job import strategy_of
from tests.federations import grid_of, make_job
from tests.upkeep.jobs import KEYS, SETTINGS

OLD = SETTINGS["model"]


@pytest.fixture
def grid(out, quick):
    """The parties of `out`, whose stores now hold the model ``new`` too."""
    job = make_job(KEYS, out, **SETTINGS | {"model": "new"})
    strategy = strategy_of(job)
    strategy.settings = strategy.settings.simulated(encrypts=False)
    strategy.start(grid := grid_of(job, resident=False))
    return grid


def test_the_promoted_model_is_the_one_in_use_until_it_is_rolled_back_or_deleted(cli, out, grid):
    def in_use(**named):
        return Predictor.on_grid(grid, store=out / "server", **named)._predictor.options.model

    assert "nothing to roll back" in cli("models out --roll-back").err
    assert "no model 'neu'" in cli("models out --promote neu").err
    assert "no model of a label holder's" in cli("models out/parties/a --promote new").err
    for name in (OLD, "new", "new"):
        assert cli(f"models out/server --promote '{name}'").status == 0
    assert (in_use(), in_use(model=OLD)) == ("new", OLD)
    assert "'new'" in cli("models out").rows[-1]
    assert f"to '{OLD}'" in cli("models out --roll-back").out
    assert in_use() == OLD
    cli("models out --promote new")
    assert "nothing is served" in cli("models out/server --delete new").out
    with pytest.raises(VflError, match=r"'new' has been deleted.*--roll-back"):
        in_use()
    cli("models out --roll-back")
    assert in_use() == OLD


def test_a_model_that_a_party_cannot_serve_never_replaces_the_one_in_use(
    cli, out, grid, monkeypatch
):
    monkeypatch.setattr(
        "flwr_vfl.prediction.stand_ins.StandIns.judge", lambda *_: Verdict(True, 1, "")
    )
    cli(f"models out --promote '{OLD}'")
    follower = Follower(lambda: GridPredictor.load(grid, out / "server", {"deadline": 60}))
    follower.current.prepare()
    folder = max((out / "parties/b/models").iterdir(), key=lambda path: path.stat().st_mtime)
    shutil.rmtree(folder)
    cli("models out --promote new")
    while "cannot be served" not in follower.problem:
        follower.step()
        assert follower.current.options.model == OLD
    assert "party 'b': it refused: its store lacks this model" in follower.problem
    cli("models out --roll-back")
    follower.step()
    assert (follower.problem, follower.current.options.model) == ("", OLD)
