import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    """By format, the folder that `record_stores.py` wrote. Copy a case before changing it."""
    folders = {version: tmp_path_factory.mktemp(f"format-{version}") for version in (1, 2)}
    for version, folder in folders.items():
        shutil.unpack_archive(Path(__file__).with_name(f"format-{version}.zip"), folder)
    return folders
