"""Write a deployment for a job: a Flower App, and each side's own settings beside it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from flwr_vfl.clients.settings import PartySettings, beyond_preset
from flwr_vfl.deployment.disclosure import disclosure
from flwr_vfl.deployment.gateway import CONFIG_FILE, Gateway
from flwr_vfl.deployment.instructions import instructions
from flwr_vfl.deployment.label_holder import DEFAULT_FILE
from flwr_vfl.deployment.requirements import party_requirements
from flwr_vfl.errors import InputError
from flwr_vfl.model_settings import StrategySettings
from flwr_vfl.plugins import Reference
from flwr_vfl.settings import Settings
from flwr_vfl.simulation.job import Job
from flwr_vfl.store import storage

_PYPROJECT = """\
[project]
name = "vfl"
version = "1.0.0"
description = "Vertical federated learning with flwr_vfl"
license = "Apache-2.0"
# Each side installs flwr_vfl itself. Listed here, it would be looked for on an index.
dependencies = []

[tool.flwr.app]
publisher = "label-holder"
# Every node gets the bundle, so it has these files and no others.
fab-include = ["/server_app.py", "/client_app.py"]

[tool.flwr.app.components]
serverapp = "server_app:app"
clientapp = "client_app:app"

# Every node sees these too. An empty value leaves the label holder's own setting.
[tool.flwr.app.config]
action = "train"
model = ""
dataset = ""
against = ""
base = ""
"""

_LABEL_HOLDER_HEADER = """\
# It stays on the SuperLink's machine, and every run reads it anew. Paths are relative to it.
# To score new rows, list the file of their ids under [rows], such as: week-12 = "week-12.csv"
# Live scoring takes port, deadline, cache_seconds and more under [endpoint].

"""

_PARTY_HEADER = """\
# It stays on this party's machine, and every message reads it anew. Paths are relative to it.
# To offer new rows, list their file under [data], such as: week-12 = "week-12.csv"

"""

_NO_LEVELS = 'levels = "off"\n'
_NO_LEVELS_WARNING = """\
# The next line releases real numbers, from which the label holder can rebuild your rows. The epoch
# and batch schedules need them. Remove the line to refuse.
"""


def write_deployment(job: Job, address: str) -> str:
    """Write the deployment of `job` into its ``out`` folder, and return its README's text.

    Parameters
    ----------
    address : str
        ``HOST:PORT``, at which the parties reach the label holder's gateway.
    """
    out = job.out.expanduser()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Choose another for the deployment.")
    if job.base:
        raise InputError(
            "A new deployment has no model to go on from. Leave 'base' out, and give it in the "
            "run config of a later training."
        )
    gateway = Gateway.at(address)
    steps = instructions(job.names, gateway)
    readme = f"## What each side learns\n\n{disclosure(job)}\n## Steps\n\n{steps}"
    files = {
        "app/pyproject.toml": _PYPROJECT,
        "app/server_app.py": "from flwr_vfl import server_app\n\napp = server_app()\n",
        "app/client_app.py": "from flwr_vfl import party_app\n\napp = party_app()\n",
        f"label-holder/{DEFAULT_FILE}": _LABEL_HOLDER_HEADER + tomli_w.dumps(_label_holder(job)),
        f"label-holder/{CONFIG_FILE}": gateway.config(),
        "README.md": f"# A flwr_vfl deployment\n\n{readme}",
    }
    for name in job.names:
        party = job.parties[name]
        chosen = _chosen(party, PartySettings.model_fields)
        keys = {"name": name, "store": "store", **beyond_preset(chosen)}
        keys["data"] = _located(party.datasets)
        files[f"parties/{name}/party.toml"] = _PARTY_HEADER + tomli_w.dumps(keys).replace(
            f"\n{_NO_LEVELS}", f"\n{_NO_LEVELS_WARNING}{_NO_LEVELS}"
        )
        files[f"parties/{name}/requirements.txt"] = party_requirements(party)
    for name, text in files.items():
        storage.write_bytes(out / name, text.encode(), private=False)
    return readme


def _label_holder(job: Job) -> dict[str, Any]:
    # A simulation matches in the clear to save time. That is no choice to carry over.
    wanted = {*StrategySettings.model_fields, "rounds", "timeout"} - {"matching"}
    keys = {"parties": job.names, "store": "store", **_chosen(job, wanted)}
    return keys | {"labels": _located({job.dataset: job.labels}), "rows": {}}


def _chosen(settings: Settings, names: Iterable[str]) -> dict[str, Any]:
    """Return those of `names` that were given, so that the rest keep following the defaults."""
    given = settings.model_fields_set.intersection(names)
    keys = settings.model_dump(mode="json", include=given, exclude_none=True)
    plain = (n for n in keys if isinstance(r := getattr(settings, n), Reference) and not r.settings)
    return keys | {name: keys[name]["use"] for name in plain}


def _located(files: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(Path(file).expanduser().absolute()) for name, file in files.items()}
