"""Call this environment's ``flwr`` command."""

import json
import os
import shutil
import subprocess
import sysconfig
from typing import Any

from flwr_vfl.simulation.runtimes.quiet import QUIET


def start_flwr(*arguments: str) -> "subprocess.Popen[str]":
    """Start ``flwr``, whether or not the environment is activated. Its errors join its output."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return subprocess.Popen(
        [shutil.which("flwr", path=path) or "flwr", *arguments],
        env=QUIET | dict(os.environ) | {"PATH": path, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )


def ask_flwr(*arguments: str) -> dict[str, Any]:
    """Return what ``flwr`` prints as JSON. Any other output comes back as ``error-message``."""
    with start_flwr(*arguments, "--format", "json") as process:
        output = process.communicate()[0]
    try:
        return dict(json.JSONDecoder().raw_decode(output, output.index("{"))[0])
    except ValueError:
        return {"error-message": output}
