import os

import pytest

# Before Flower or Ray is imported: both read these once.
from flwr_vfl.simulation.runtimes.quiet import LOOPBACK, QUIET, quiet_home

os.environ.update(QUIET | LOOPBACK | {"FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1"})
os.environ.pop("RAY_ADDRESS", None)
# The models are tiny, so more threads only get in each other's way.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_ignore_collect(collection_path):
    """Leave out the files that import Flower's internals, where this Flower lacks them."""
    from flwr_vfl.flower import supports

    internal = collection_path.match("deployment/test_serving.py") or collection_path.match(
        "deployment/test_commands.py"
    )
    return True if internal and not supports("flwr-vfl serve") else None


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that parallel workers end together."""
    longest = ("test_processes", "test_flwr_run", "test_faults", "test_tutorial", "test_ray")
    items.sort(key=lambda item: not item.path.name.startswith(longest))


@pytest.fixture(scope="session")
def quiet_environment():
    """The environment for a Flower or Ray process that a test starts."""
    import sysconfig

    with quiet_home() as home:
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        yield os.environ | {"HOME": home, "PATH": path}


@pytest.fixture
def quick(monkeypatch):
    """Fit every model for a few steps only, for tests of the protocol rather than of accuracy."""
    monkeypatch.setattr("flwr_vfl.learners.bottom._MIN_LOCAL_STEPS", 3)
    monkeypatch.setattr("flwr_vfl.schedules.epoch._MIN_HEAD_STEPS", 3)
    monkeypatch.setattr("flwr_vfl.heads.head._STEPS_BETWEEN_CHECKS", 2)
    monkeypatch.setattr("flwr_vfl.audit.subset_heads._STEPS_BETWEEN_CHECKS", 2)
    monkeypatch.setattr("flwr_vfl.defenses.numerical.subspace._FEWEST_STEPS", 10)
    monkeypatch.setattr("flwr_vfl.defenses.baselines._VFLIP_STEPS", 10)
    monkeypatch.setattr("flwr_vfl.learners.network._MOST_CHECKS", 2)
    monkeypatch.setattr("flwr_vfl.learners.trees._MOST_ROUNDS", 20)


@pytest.fixture(scope="session")
def digits():
    """The labels, target and four parties of the embedded digits."""
    from flwr_vfl.simulation.digits import digits_job

    return digits_job()


@pytest.fixture(scope="session")
def digits_model(digits, tmp_path_factory):
    """The folder of a default model of the digits, trained from files. Do not change it."""
    import numpy as np

    from flwr_vfl import train

    folder = tmp_path_factory.mktemp("digits")
    digits["labels"].to_csv(folder / "labels.csv", index=False)
    for name, (ids, images) in digits["parties"].items():
        np.savez(folder / f"{name}.npz", id=ids, x=images)
    parties = {name: folder / f"{name}.npz" for name in digits["parties"]}
    out = folder / "rvfr"
    train(labels=folder / "labels.csv", target="digit", parties=parties, out=out, rounds=5, seed=0)
    return out
