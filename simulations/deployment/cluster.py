"""Stock Flower processes on loopback, with TLS and node authentication, behind nginx.

Each side runs the very commands in the README that ``flwr-vfl new`` wrote, in its own folder.
"""

import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sysconfig
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Self

from flwr_vfl.deployment.gateway import Gateway
from flwr_vfl.simulation.runtimes.quiet import QUIET

LINK, GATEWAY = "superlink", "gateway"
_HOST = "127.0.0.1"
_LONGEST_WAIT_SECONDS = 900
_REJOIN_SECONDS = 5


def free_port() -> int:
    """Return a port on loopback that nothing listens on."""
    with socket.create_server((_HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def free_address() -> str:
    """Return an address for a gateway, whose SuperLink's port is free too."""
    while True:
        gateway = Gateway("localhost", free_port())
        with contextlib.suppress(OSError), socket.create_server((_HOST, gateway.link_port)):
            return gateway.address


def shell_blocks(markdown: str) -> list[str]:
    """Return a page's blocks of shell commands."""
    return [block.strip() for block in re.findall(r"^```sh\n(.*?)^```", markdown, re.M | re.S)]


class Cluster:
    """The processes of the deployment in `folder`. Leaving the ``with`` block ends them all.

    Attributes
    ----------
    processes : dict
        By name. Each leads a process group, and writes to ``logs/NAME.log``.
    environment : dict
        Further variables for the processes that are started from now on.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.holder = folder, folder / "label-holder"
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.environment: dict[str, str] = {}
        self.ports: dict[str, int] = defaultdict(free_port)
        self._blocks = shell_blocks((folder / "README.md").read_text())
        self.gateway = Gateway.at(re.findall(r"--superlink (\S+)", self.command("--superlink"))[0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for name in list(self.processes):
            self.kill(name)

    def command(self, text: str) -> str:
        """Return the README's first block that has `text`."""
        return next(block for block in self._blocks if text in block)

    def start_link(self) -> None:
        """Start the SuperLink and, unless it runs, the gateway. Return once both listen."""
        if not (self.holder / "ca.crt").exists():
            self.call(self.command("openssl"), self.holder)
        self.start(LINK, self.holder, self.command("flower-superlink"))
        if GATEWAY not in self.processes:
            # Root's nginx would become the user nobody, who does not exist in a user namespace.
            user = " -g 'user root;'" if os.geteuid() == 0 else ""
            self.start(GATEWAY, self.holder, self.command("nginx") + user)
        self.wait_until(lambda: listens(self.gateway.port), GATEWAY)
        self.wait_until(lambda: listens(self.gateway.link_port), LINK)

    def register(self, party: str) -> int:
        """Register a party's key, pin its name, and return its node's id."""
        self._keyed(party)
        first = shlex.split(self.command("flwr-vfl register").splitlines()[0])
        own = [*first[:2], party, first[3].replace(f"/{first[2]}/", f"/{party}/"), *first[4:]]
        output = self.call(shlex.join(own), self.folder)
        return int(re.findall(r"SuperNode (\d+)", output)[0])

    def start_node(self, name: str, *, serve: bool = False) -> None:
        """Start a SuperNode in ``parties/NAME``.

        Parameters
        ----------
        serve : bool
            Whether ``flwr-vfl serve`` answers for the node, instead of the run's bundle.
        """
        folder = self._keyed(name)
        command = self.command("--isolation process" if serve else "--node-config")
        self.start(name, folder, f"{command} --port {self.ports[name]}")
        if serve and f"{name}-serve" not in self.processes:
            self.start_serving(name)

    def rejoin(self, name: str, *, serve: bool = False) -> None:
        """Start a killed SuperNode until it is let in, which takes up to a minute."""
        while True:
            self.start_node(name, serve=serve)
            try:
                return self.wait_until_joined(name)
            except ChildProcessError:
                self.kill(name)
                time.sleep(_REJOIN_SECONDS)

    def start_serving(self, name: str) -> None:
        """Start ``flwr-vfl serve`` for a party's node, as the process ``NAME-serve``."""
        command = f"{self.command('flwr-vfl serve')} --port {self.ports[name]}"
        self.start(f"{name}-serve", self.folder / "parties" / name, command)

    def submit(self, name: str, **config: str) -> None:
        """Start ``flwr-vfl run`` as the process `name`."""
        chosen = shlex.quote(" ".join(f'{key}="{value}"' for key, value in config.items()))
        flags = f" --run-config {chosen}" if config else ""
        self.start(name, self.folder, self.command("flwr-vfl run") + flags)

    def run(self, **config: str) -> tuple[int, str]:
        """Run the app to its end, and return the command's exit status and output."""
        self.submit("run", **config)
        return self.finish("run")

    def call(self, command: str, folder: Path) -> str:
        """Run shell commands that have to succeed, and return their output."""
        self.start("command", folder, command)
        status, output = self.finish("command")
        if status:
            raise ChildProcessError(f"{command} failed:\n{output}")
        return output

    def start(self, name: str, folder: Path, command: str) -> None:
        """Start shell commands in `folder`. Each side has a home folder of its own."""
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"], "/usr/sbin"])
        home = self.holder if folder == self.folder else folder
        # Progress is read off the logs.
        own = {"PATH": path, "HOME": str(home), "FLWR_LOG_LEVEL": "INFO"}
        inherited = {
            key: value
            for key, value in os.environ.items()
            if key != "FLWR_HOME" and not key.lower().endswith("_proxy")
        }
        (self.folder / "logs").mkdir(exist_ok=True)
        with (self.folder / "logs" / f"{name}.log").open("wb") as log:
            self.processes[name] = subprocess.Popen(
                ["bash", "-ec", command],
                cwd=folder,
                env=inherited | QUIET | own | self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def finish(self, name: str, seconds: float | None = _LONGEST_WAIT_SECONDS) -> tuple[int, str]:
        """Wait for a process to end by itself, and return its exit status and output."""
        status = self.processes[name].wait(seconds)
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

    def _keyed(self, name: str) -> Path:
        folder = self.folder / "parties" / name
        if not (folder / "node-key").exists():
            self.call(self.command("ssh-keygen"), folder)
            shutil.copy(self.holder / "ca.crt", folder)
        return folder


def listens(port: int) -> bool:
    """Whether something listens on this port of loopback."""
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0
