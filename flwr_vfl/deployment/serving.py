"""Answer a SuperNode's messages with the installed flwr_vfl, never with a submitted bundle.

A SuperNode started with ``--isolation process`` runs no app itself: it offers each message as a
task on its Runtime API. This takes the place of ``flower-superexec`` there. It takes ClientApp
tasks only, and leaves the bundle unopened. It also stays alive, so imports are paid for once.

Flower has no public client for that API, so only this module and ``node_tasks`` use its internals.
"""

import contextlib
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import httpx
from flwr.clientapp import ClientApp
from flwr.proto import runtime_pb2 as api
from flwr.supercore.auth import load_superexec_auth_secret
from flwr.supercore.constant import TaskType
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClientInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from flwr_vfl.clients.app import add_file_handlers
from flwr_vfl.clients.config import load_party
from flwr_vfl.clients.polling import PollingApp
from flwr_vfl.deployment.instructions import NODE_SECRET_FILE
from flwr_vfl.deployment.node_tasks import Inbox
from flwr_vfl.errors import InputError
from flwr_vfl.log import logger
from flwr_vfl.settings import beside
from flwr_vfl.simulation.runtimes.quiet import environment

_HOST = "127.0.0.1"
# Asking for a task 20 times a second takes a tenth of a core, so an idle party asks less often.
_BUSY_PAUSE_SECONDS, _IDLE_PAUSE_SECONDS, _IDLE_AFTER_SECONDS = 0.1, 0.25, 5
# Each read of a socket waits this long for a training's thread to yield. Python's own is 5 ms.
_SWITCH_SECONDS = 0.0002
_OPEN_NODE = (
    "The SuperNode asks for no secret, so any process on this machine can take its messages. Write "
    f"one into {NODE_SECRET_FILE} beside the party's file, and start the node with "
    f"--superexec-auth-secret-file {NODE_SECRET_FILE}."
)


def serve_party(path: Path, port: int, secret_file: Path | None = None) -> NoReturn:
    """Be the party in the file at `path` for the SuperNode on this machine's `port`, for ever.

    The SuperNode may start later, or restart. `secret_file` is its SuperExec secret, and by
    default ``node-secret`` beside `path`.
    """
    node = load_party(path)
    inbox = Inbox(PollingApp(add_file_handlers(ClientApp(), lambda _: path)))
    sys.setswitchinterval(_SWITCH_SECONDS)
    if node.party.has_trees:
        # Now, so that no run waits for it. If it is missing, the party's log will say so.
        with contextlib.suppress(ImportError):
            import_module("flwr_vfl.learners.trees")
    if secret_file is None and (usual := beside(path, NODE_SECRET_FILE)).exists():
        secret_file = usual
    request = api.AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
    tasks, status = _connect(port, *_authentication(secret_file)), ""
    ready, idle_at = f"Answering as the party '{node.name}'", 0.0
    while True:
        try:
            token, latest = tasks.AcquireTask(request).token, ready
        except (httpx.HTTPError, ValueError) as error:
            token, latest = "", _explain(error, port)
        if latest != status:
            logger.info("%s", status := latest)
            if latest == ready and _is_open(port):
                logger.warning(_OPEN_NODE)
        if token:
            inbox.take(_connect(port, RuntimeTokenHttpInterceptor(token)))
        if inbox.answer_arrived() or token:
            idle_at = time.monotonic() + _IDLE_AFTER_SECONDS
        else:
            time.sleep(_BUSY_PAUSE_SECONDS if time.monotonic() < idle_at else _IDLE_PAUSE_SECONDS)


def _is_open(port: int) -> bool:
    """Whether the SuperNode answers a request that lacks the secret. It asks for no task."""
    try:
        with contextlib.closing(_connect(port)) as stranger:
            stranger.AcquireTask(api.AcquireTaskRequest())
    except (httpx.HTTPError, ValueError):
        return False
    return True


def _explain(error: Exception, port: int) -> str:
    """Return what to log while no task can be had, or raise what waiting would not mend."""
    address = f"{_HOST}:{port}"
    if isinstance(error, httpx.ConnectError):
        return f"Waiting for a SuperNode with --isolation process at {address}"
    status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else 0
    if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
        raise InputError(
            f"The SuperNode at {address} refuses this process (HTTP {status}). Give both the same "
            "--superexec-auth-secret-file."
        )
    if httpx.codes.is_client_error(status):
        raise InputError(
            f"What answers at {address} is no SuperNode (HTTP {status}). Check --port."
        )
    cause = f"HTTP {status}" if status else f"{type(error).__name__}: {error}"
    return f"The request to {address} failed ({cause}). Trying again."


def _authentication(secret_file: Path | None) -> list[ProtobufClientInterceptor]:
    try:
        secret = load_superexec_auth_secret(str(secret_file) if secret_file else None)
    except ValueError as error:
        raise InputError(f"{error}. Check --superexec-auth-secret-file.") from None
    if secret is None:
        return []
    methods = ["/flwr.proto.Runtime/AcquireTask"]
    return [SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=methods)]


def _connect(port: int, *interceptors: ProtobufClientInterceptor) -> RuntimeHttpClient:
    # The client reads the proxy variables when it is made, and would send loopback there too.
    with environment({"no_proxy": "*", "NO_PROXY": "*"}):
        return RuntimeHttpClient.from_server_address(f"{_HOST}:{port}", True, None, interceptors)
