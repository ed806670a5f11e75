"""Write a deployment for a job: a Flower App, and each side's own settings beside it."""

import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from flwr_vfl import storage
from flwr_vfl.clients.app import NODE_CONFIG_KEY
from flwr_vfl.clients.settings import PartySettings, beyond_preset
from flwr_vfl.errors import InputError
from flwr_vfl.jobs.job import Job
from flwr_vfl.jobs.label_holder import DEFAULT_FILE
from flwr_vfl.settings import Settings
from flwr_vfl.strategies.settings import StrategySettings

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
"""

_LABEL_HOLDER_HEADER = """\
# It stays on the SuperLink's machine, and every run reads it anew. Paths are relative to it.
# To score new rows, list the file of their ids under [rows], such as: week-12 = "week-12.csv"

"""

_PARTY_HEADER = """\
# It stays on this party's machine, and every message reads it anew. Paths are relative to it.
# To offer new rows, list their file under [data], such as: week-12 = "week-12.csv"

"""

_COMMANDS = """\
Every side installs flwr_vfl, and keeps its own folder and data to itself.

1. The label holder, in label-holder/, with a TLS certificate for {host}:

    flower-superlink --host {bind} --port {port} --enable-supernode-auth \\
        --ssl-ca-certfile ca.crt --ssl-certfile server.pem --ssl-keyfile server.key \\
        --database superlink.db --disable-runtime-dependency-installation

   Whoever can reach that port can also register keys and run code on this machine. To prevent
   it, use --host 127.0.0.1, and give the parties a proxy that passes only /v1/fleet/.

   In ~/.flwr/config.toml:

    [superlink.vfl]
    address = "{address}"
    root-certificates = {authority}

2. Each party, in parties/NAME/, makes a key. It sends node-key.pub and gets ca.crt:

    ssh-keygen -t ecdsa -b 384 -N "" -f node-key

3. The label holder, here, registers each key:

{registrations}

4. Each party, in its folder, checks the paths in party.toml and starts its node:

    flower-supernode --superlink {address} --root-certificates ca.crt \\
        --auth-supernode-private-key node-key --node-config '{key}="party.toml"'

   That node runs whatever code the label holder submits. To run only the flwr_vfl that it
   installed itself, a party adds --isolation process, and starts beside the node:

    flwr-vfl serve party.toml

   Nodes that share a machine each need a --port of their own, in both commands.

5. The label holder, here, trains, and later scores a data set that each side has listed:

    flwr-vfl run app vfl
    flwr-vfl run app vfl --run-config 'action="predict" dataset="week-12"'
"""


def write_deployment(job: Job, address: str) -> str:
    """Write the deployment of `job` into its ``out`` folder, and return each side's commands.

    Parameters
    ----------
    address : str
        ``HOST:PORT``, at which the parties reach the SuperLink.
    """
    out = job.out.expanduser()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Choose another for the deployment.")
    commands = _commands(job, address)
    files = {
        "app/pyproject.toml": _PYPROJECT,
        "app/server_app.py": "from flwr_vfl import server_app\n\napp = server_app()\n",
        "app/client_app.py": "from flwr_vfl import party_app\n\napp = party_app()\n",
        f"label-holder/{DEFAULT_FILE}": _LABEL_HOLDER_HEADER + tomli_w.dumps(_label_holder(job)),
        "README.md": f"# A flwr_vfl deployment\n\n{commands}",
    }
    for name in job.names:
        party = job.parties[name]
        chosen = _chosen(party, PartySettings.model_fields)
        keys = {"name": name, "store": "store", **beyond_preset(chosen)}
        keys["data"] = _located(party.datasets)
        files[f"parties/{name}/party.toml"] = _PARTY_HEADER + tomli_w.dumps(keys)
    for name, text in files.items():
        storage.write_bytes(out / name, text.encode(), private=False)
    return commands


def _label_holder(job: Job) -> dict[str, Any]:
    # A simulation matches in the clear to save time. That is no choice to carry over.
    wanted = {*StrategySettings.model_fields, "rounds", "timeout"} - {"matching"}
    keys = {"parties": job.names, "store": "store", **_chosen(job, wanted)}
    return keys | {"labels": _located({job.dataset: job.labels}), "rows": {}}


def _chosen(settings: Settings, names: Iterable[str]) -> dict[str, Any]:
    """Return those of `names` that were given, so that the rest keep following the defaults."""
    given = settings.model_fields_set.intersection(names)
    return settings.model_dump(mode="json", include=given, exclude_none=True)


def _located(files: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(Path(file).expanduser().absolute()) for name, file in files.items()}


def _commands(job: Job, address: str) -> str:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal():
        raise InputError(f"'{address}' is no address of a SuperLink. Write it as HOST:PORT.")
    keys = (shlex.quote(f"parties/{name}/node-key.pub") for name in job.names)
    authority = job.out.expanduser().absolute() / "label-holder" / "ca.crt"
    return _COMMANDS.format(
        host=host,
        port=port,
        address=address,
        bind="127.0.0.1" if host in ("127.0.0.1", "localhost") else "0.0.0.0",
        authority=tomli_w.dumps({"a": str(authority)}).removeprefix("a = ").strip(),
        registrations="\n".join(f"    flwr supernode register {key} vfl" for key in keys),
        key=NODE_CONFIG_KEY,
    )
