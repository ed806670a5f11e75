import shutil

import pytest

from flwr_vfl import train
from tests.cli.conftest import cli  # noqa: F401
from tests.compatibility.conftest import stores  # noqa: F401
from tests.upkeep.jobs import KEYS, SETTINGS


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("upkeep") / "out"
    train(**KEYS, **SETTINGS, out=out)
    return out


@pytest.fixture
def out(trained, tmp_path):
    """A finished simulation, as ``out`` in the folder that `cli` runs in."""
    return shutil.copytree(trained, tmp_path / "out")
