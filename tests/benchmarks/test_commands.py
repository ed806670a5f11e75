"""No benchmark is left behind when the library's modules move."""

import importlib
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = sorted(path for path in ROOT.glob("simulations/**/*.py") if path.stem != "__init__")


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_each_module_imports_and_each_command_gives_its_help(file, monkeypatch, capsys):
    name = ".".join(file.relative_to(ROOT).with_suffix("").parts)
    if "parse_args(" not in file.read_text():
        importlib.import_module(name)
        return
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    monkeypatch.setattr("logging.Logger.setLevel", lambda *_: None)
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(name, run_name="__main__")
    assert "usage:" in capsys.readouterr().out
