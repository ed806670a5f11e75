"""The SuperLink that ``flwr run`` would start by itself, and leave running."""

import contextlib
import os
import signal
import socket
import subprocess
import time

import tomli_w


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(server).getsockname()[1] for server in servers]


@contextlib.contextmanager
def simulating_superlink(environment, home):
    """Run one in the folder `home`, and yield the environment in which ``flwr`` reaches it."""
    port, control = free_ports(2)
    link = {"default": "test", "test": {"address": f"127.0.0.1:{port}", "insecure": True}}
    (home / "config.toml").write_text(tomli_w.dumps({"superlink": link}))
    environment = environment | {"FLWR_HOME": str(home), "no_proxy": "127.0.0.1"}
    command = f"flower-superlink --insecure --simulation --host 127.0.0.1 --port {port}".split()
    command += ["--control-api-address", f"127.0.0.1:{control}"]
    with subprocess.Popen(command, cwd=home, env=environment, start_new_session=True) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield environment
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
