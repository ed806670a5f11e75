"""Stock Flower processes on loopback, with TLS and node authentication.

They are started as ``flwr-vfl new`` tells each side to, each in its own folder.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import tomli_w

from flwr_vfl.runtimes.quiet import QUIET
from simulations.deployment.credentials import HOST, write_certificate, write_node_key

LINK = "superlink"
_LONGEST_WAIT_SECONDS = 900


class Cluster:
    """The processes of the deployment in `folder`. Leaving the ``with`` block ends them all.

    Attributes
    ----------
    processes : dict
        By name. Each leads a process group, and writes to ``logs/NAME.log``.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.holder = folder, folder / "label-holder"
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._ports: dict[str, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for name in list(self.processes):
            self.kill(name)

    def start_link(self) -> None:
        """Start the SuperLink, and return once it listens."""
        if not (self.holder / "ca.crt").exists():
            write_certificate(self.holder)
        connection = {"address": self._address, "root-certificates": str(self.holder / "ca.crt")}
        config = tomli_w.dumps({"superlink": {"default": "vfl", "vfl": connection}})
        (self._home(self.folder) / "config.toml").write_text(config)
        self.start(
            LINK,
            self.holder,
            *("flower-superlink", "--host", HOST, "--port", str(self._port(LINK))),
            *("--ssl-ca-certfile", "ca.crt", "--ssl-certfile", "server.pem"),
            *("--ssl-keyfile", "server.key", "--database", "superlink.db"),
            *("--enable-supernode-auth", "--disable-runtime-dependency-installation"),
        )
        self.wait_until(lambda: _listens(self._port(LINK)), LINK)

    def register(self, party: str) -> int:
        """Register a party's key with the SuperLink, and return its node's id."""
        key = self._keyed(party) / "node-key.pub"
        _, output = self.call("flwr", "supernode", "register", str(key), "vfl", "--format", "json")
        return int(json.loads(output)["node-id"])

    def start_node(self, name: str, *, serve: bool = False) -> None:
        """Start a SuperNode in ``parties/NAME``. Without a ``party.toml`` there, it is no party.

        Parameters
        ----------
        serve : bool
            Whether ``flwr-vfl serve`` answers for the node, instead of the run's bundle.
        """
        folder, port = self._keyed(name), str(self._port(name))
        if serve:
            mode = ["--isolation", "process"]
            if f"{name}-serve" not in self.processes:
                self.start(
                    f"{name}-serve", folder, "flwr-vfl", "serve", "party.toml", "--port", port
                )
        else:
            is_party = (folder / "party.toml").exists()
            mode = ["--node-config", 'vfl-party="party.toml"'] if is_party else []
        self.start(
            name,
            folder,
            *("flower-supernode", "--superlink", self._address, "--host", HOST, "--port", port),
            *("--root-certificates", str(self.holder / "ca.crt")),
            *("--auth-supernode-private-key", "node-key", *mode),
        )

    def submit(self, name: str, app: str = "app", **config: str) -> None:
        """Start ``flwr-vfl run`` as the process `name`."""
        chosen = [f'--run-config={key}="{value}"' for key, value in config.items()]
        self.start(name, self.folder, "flwr-vfl", "run", app, "vfl", *chosen)

    def run(self, app: str = "app", **config: str) -> tuple[int, str]:
        """Run the app to its end, and return the command's exit status and output."""
        self.submit("run", app, **config)
        return self.finish("run")

    def call(self, *command: str) -> tuple[int, str]:
        """Run one of the label holder's commands, and return its exit status and output."""
        self.start("command", self.folder, *command)
        return self.finish("command")

    def start(self, name: str, folder: Path, *command: str) -> None:
        """Start `command` in `folder`, with a Flower home of that folder's own."""
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        own = {"PATH": path, "FLWR_HOME": str(self._home(folder)), "no_proxy": HOST}
        own["FLWR_LOG_LEVEL"] = "INFO"  # Progress is read off the logs.
        (self.folder / "logs").mkdir(exist_ok=True)
        with (self.folder / "logs" / f"{name}.log").open("wb") as log:
            self.processes[name] = subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | QUIET | own,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def finish(self, name: str) -> tuple[int, str]:
        """Wait for a process to end by itself, and return its exit status and output."""
        status = self.processes[name].wait(_LONGEST_WAIT_SECONDS)
        self.kill(name)
        return status, self.output(name)

    def kill(self, name: str) -> None:
        """Send SIGKILL to a process's group. A SuperLink's children then end by themselves."""
        process = self.processes.pop(name)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def output(self, name: str) -> str:
        """Return what a process has printed since its last start."""
        return (self.folder / "logs" / f"{name}.log").read_text(errors="replace")

    def wait_until(self, condition: Callable[[], object], name: str) -> None:
        """Wait for something that the process `name` brings about."""
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while not condition():
            if self.processes[name].poll() is not None or time.monotonic() > deadline:
                raise ChildProcessError(f"{name} ended or hangs:\n{self.output(name)}")
            time.sleep(0.1)

    def wait_until_joined(self, name: str) -> None:
        """Wait until the SuperLink has let a node in."""
        self.wait_until(lambda: "SuperNode ID" in self.output(name), name)

    @property
    def _address(self) -> str:
        return f"{HOST}:{self._port(LINK)}"

    def _port(self, name: str) -> int:
        while name not in self._ports:
            with socket.create_server((HOST, 0)) as probe:
                if (port := probe.getsockname()[1]) not in self._ports.values():
                    self._ports[name] = port
        return self._ports[name]

    def _keyed(self, name: str) -> Path:
        folder = self.folder / "parties" / name
        if not (folder / "node-key").exists():
            folder.mkdir(exist_ok=True)
            write_node_key(folder)
        return folder

    @staticmethod
    def _home(folder: Path) -> Path:
        (folder / ".flwr").mkdir(exist_ok=True)
        return folder / ".flwr"


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
