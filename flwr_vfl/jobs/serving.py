"""Answer a SuperNode's messages with the installed flwr_vfl, never with a submitted bundle.

A SuperNode started with ``--isolation process`` runs no app itself: it offers each message as a
task on its Runtime API. This takes the place of ``flower-superexec`` there. It takes ClientApp
tasks only, and leaves the bundle unopened. It also stays alive, so imports are paid for once.

Flower has no public client for that API, so this is the one module tied to its internals.
"""

import contextlib
import time
from pathlib import Path
from typing import NoReturn

import httpx
from flwr.app import Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode, SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest, SendTaskHeartbeatRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClientInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from flwr_vfl.clients.app import add_file_handlers
from flwr_vfl.clients.config import load_party
from flwr_vfl.strategies import logger

_POLL_SECONDS = 0.25
_OTHER_APP = "This node answers only flwr_vfl's requests."


def serve_party(path: Path, port: int) -> NoReturn:
    """Be the party in the file at `path` for the SuperNode on this machine's `port`, for ever.

    The SuperNode may start later, or restart.
    """
    name, address = load_party(path).name, f"127.0.0.1:{port}"
    app = add_file_handlers(ClientApp(), lambda context: path)
    request = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
    tasks, reachable = _connect(address), None
    while True:
        try:
            token = tasks.AcquireTask(request).token
        except httpx.HTTPError:
            if reachable is not False:
                logger.info("Waiting for a SuperNode with --isolation process at %s", address)
            token, reachable = "", False
        else:
            if not reachable:
                logger.info("Answering as the party '%s'", name)
            reachable = True
        if not token:
            time.sleep(_POLL_SECONDS)
            continue
        try:
            with contextlib.closing(_connect(address, RuntimeTokenHttpInterceptor(token))) as task:
                _answer(task, app)
        except Exception as error:
            # Whatever a message does to its own task, the next one must find the party there.
            logger.warning("A message was lost, which the label holder will repeat: %s", error)


def _answer(task: RuntimeHttpClient, app: ClientApp) -> None:
    def beat() -> bool:
        # Flower's own heartbeat ends the process when its task has expired.
        with contextlib.suppress(httpx.HTTPError):
            task.SendTaskHeartbeat(SendTaskHeartbeatRequest())
        return True

    heartbeat = HeartbeatSender(beat)
    heartbeat.start()
    try:
        message, context, _, _ = pull_task_input(task)
        try:
            reply = app(message, context)
        except ValueError:
            # The party's handlers raise nothing, so this is a type that none of them takes.
            reply = Message(Error(ErrorCode.INVALID_FAB, _OTHER_APP), reply_to=message)
        outcome = reply.error.reason if reply.has_error() else "answered"
        logger.info("Run %d, %s: %s", context.run_id, message.metadata.message_type, outcome)
        push_message(task, reply, context)
        push_task_output(task, context, SubStatus.COMPLETED, "")
    finally:
        heartbeat.stop()


def _connect(address: str, *interceptors: ProtobufClientInterceptor) -> RuntimeHttpClient:
    return RuntimeHttpClient.from_server_address(address, True, None, interceptors)
