import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    """The folder of what `record_stores.py` recorded. Copy a case before changing it."""
    folder = tmp_path_factory.mktemp("stores")
    shutil.unpack_archive(Path(__file__).with_name("stores.zip"), folder)
    return folder
