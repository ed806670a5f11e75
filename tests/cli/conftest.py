import shlex
from dataclasses import dataclass

import pytest

from flwr_vfl.cli import main


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        """The lines of the output, with the padding of tables taken out."""
        return [" ".join(line.split()) for line in self.out.splitlines()]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        return Ran(stop.value.code, *capsys.readouterr())

    return run
