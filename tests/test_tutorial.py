"""The tutorial's files are written and its commands run, in order, and it tells the truth."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from flwr_vfl.cli import main
from tests.simulation.runtimes.superlink import simulating_superlink

ROOT = Path(__file__).parent.parent
BLOCK = r"^(?:`([\w./]+)`:\n\n|(<!-- not run -->\n))?```\w+\n(.*?)^```"


def run(command, monkeypatch):
    """Run a shell command, and keep the folder and the variables that it leaves."""
    program, *arguments = shlex.split(command)
    # These three run in this process, which saves importing torch for each.
    if program == "python":
        runpy.run_path(*arguments, run_name="__main__")
    elif program == "pytest":
        monkeypatch.setattr(sys, "path", [*sys.path])
        assert pytest.main(arguments) == 0
    elif program == "flwr-vfl":
        with pytest.raises(SystemExit, match=r"^0$"):
            main(arguments)
    else:
        script = ["bash", "-ec", f"{{\n{command}\n}} >&2; env -0"]
        left = subprocess.run(script, stdout=subprocess.PIPE, text=True, check=True, timeout=600)
        for variable in left.stdout.split("\0")[:-1]:
            monkeypatch.setenv(*variable.split("=", 1))
        monkeypatch.chdir(os.environ["PWD"])
        monkeypatch.setattr(sys, "path", sys.path + os.environ["PYTHONPATH"].split(os.pathsep))


@pytest.mark.slow
def test_the_tutorial_does_what_it_says(tmp_path, quiet_environment, monkeypatch, capfd):
    home = shutil.copytree(quiet_environment["HOME"], tmp_path / "home")
    environment = quiet_environment | {"HOME": str(home), "PYTHONPATH": str(ROOT)}
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    with simulating_superlink(environment, tmp_path) as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        for file, is_skipped, text in re.findall(BLOCK, page, re.M | re.S):
            if file:
                Path(file).write_text(text)
            elif not is_skipped:
                for command in re.split(r"\n(?! |done)", text.strip()):
                    run(command.replace("\\\n", ""), monkeypatch)

    printed = "".join(capfd.readouterr())
    default, capped, on_ray = (
        json.loads(Path(folder, "metrics.json").read_text())
        for folder in ("model", "capped", "stores/label-holder/models/default")
    )
    assert default["test"]["auc"] > 0.95
    assert default["privacy"]["gradient_epsilon"] == 3
    assert default["privacy"]["bits_per_row"]["lab"] == pytest.approx(4.6, abs=0.05)
    scored = pd.read_csv("scored.csv")
    assert scored["probability"].between(scored["low"] - 1e-6, scored["high"] + 1e-6).all()

    undefended, defended = re.findall(r"(\d+)% right, and the registry is named in (\d+)%", printed)
    assert int(undefended[0]) < 50
    assert int(defended[0]) > 80
    assert int(defended[1]) == 100

    assert "1 passed" in printed
    assert capped["certified"]["accuracy"] > default["certified"]["accuracy"]
    assert "Test scores:" in printed
    assert on_ray["test"]["auc"] > 0.9
