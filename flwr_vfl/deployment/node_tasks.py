"""Take a SuperNode's tasks through its Runtime API, and answer each once its message has arrived.

A SuperNode offers a task before it has downloaded the task's message. If the run ends meanwhile,
as by ``flwr stop``, the node goes on to the next message and never completes or withdraws that one.
So nothing here waits for a download.
"""

import contextlib
import time
from collections.abc import Iterator

import httpx
from flwr.app import Error, Message
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode, SubStatus
from flwr.common.serde import context_from_proto, message_from_proto
from flwr.proto import runtime_pb2 as api
from flwr.proto.message_pb2 import PullObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_confirm_message_received_fn_protobuf,
    make_pull_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.runtime.run_clientapp import push_message, push_task_output

from flwr_vfl.log import logger
from flwr_vfl.protocol.refusals import Refusal

_HEADER_SECONDS, _PAUSE_SECONDS = 10, 0.01
_OTHER_APP = "This node answers only flwr_vfl's requests."


class Inbox:
    """The tasks that have been taken and not yet answered by `app`."""

    def __init__(self, app: ClientAppCallable) -> None:
        self._app = app
        self._tasks: list[_Task] = []

    def take(self, client: RuntimeHttpClient) -> None:
        """Start the task whose token `client` has. The inbox closes the client."""
        with _logging_loss(), contextlib.ExitStack() as on_failure:
            on_failure.callback(client.close)
            self._tasks.append(_Task(client))
            on_failure.pop_all()

    def answer_arrived(self) -> bool:
        """Answer a task whose message is here, or drop a lost one. Return whether a task ended."""
        for task in self._tasks[::-1]:
            with _logging_loss():
                if not task.has_arrived():
                    continue
                self._abandon_all_but(task)
                task.answer(self._app)
            self._tasks.remove(task)
            task.close()
            return True
        return False

    def _abandon_all_but(self, arrived: "_Task") -> None:
        # A node handles one message at a time, so it has given up the others. They must get no
        # reply, which it would take for this one's, and stay a reply behind from then on.
        for task in [task for task in self._tasks if task is not arrived]:
            self._tasks.remove(task)
            task.abandon()
            task.close()


class _Task:
    """One started task, kept alive by a heartbeat until `close`."""

    def __init__(self, client: RuntimeHttpClient) -> None:
        # A task that expires is reported only if its message was taken, so that comes first. The
        # SuperNode offers the task a moment before it has the message's header.
        deadline = time.monotonic() + _HEADER_SECONDS
        while not (taken := client.PullMessages(api.PullAppMessagesRequest())).messages_list:
            if time.monotonic() > deadline:
                break
            time.sleep(_PAUSE_SECONDS)
        started = client.PullTaskInput(api.PullTaskInputRequest())
        if not taken.messages_list:
            raise LookupError("its task had no message")
        self._client, self._id = client, started.task_id
        self._header = message_from_proto(taken.messages_list[0])
        self._tree = taken.message_object_trees[0]
        self._context = context_from_proto(started.context)
        self._node = Node(node_id=self._context.node_id)
        self._heartbeat = HeartbeatSender(self._beat)
        self._heartbeat.start()

    def has_arrived(self) -> bool:
        """Whether the node has stored the message, which it does once all of it is downloaded."""
        run, root = self._context.run_id, self._tree.object_id
        stored = self._client.PullObject(
            PullObjectRequest(node=self._node, run_id=run, object_id=root)
        )
        if not stored.object_found:
            raise LookupError("the SuperNode could not download it")
        return bool(stored.object_available)

    def answer(self, app: ClientAppCallable) -> None:
        """Reply, whatever `app` does. A SuperNode takes no other message until then."""
        header, context = self._header, self._context
        TaskIdentity.task_id, TaskIdentity.run_id = self._id, context.run_id
        TaskIdentity.node_id = context.node_id
        try:
            reply = app(self._download(), context)
        except ValueError:
            # The party's handlers raise nothing, so this is a type that none of them takes.
            reply = Message(Error(ErrorCode.INVALID_FAB, _OTHER_APP), reply_to=header)
        except (Exception, SystemExit) as error:
            logger.warning("A message could not be answered: %r", error)
            reply = Refusal.FAILED.reply_to(header)
        if not (reply.has_error() and reply.error.code == Refusal.PENDING):
            self._log(str(reply.error.reason) if reply.has_error() else "answered")
        push_message(self._client, reply, context)
        push_task_output(self._client, context, SubStatus.COMPLETED, "")

    def abandon(self) -> None:
        """End the task without a reply. Left to expire, it would get one from the node."""
        self._log("never arrived")
        push_task_output(self._client, None, SubStatus.FAILED, "Its message never arrived.")

    def close(self) -> None:
        """Stop the heartbeat, and disconnect."""
        self._heartbeat.stop()
        self._client.close()

    def _download(self) -> Message:
        client, node, run = self._client, self._node, self._context.run_id
        message = pull_and_inflate_object_from_tree(
            self._tree,
            make_pull_object_fn_protobuf(client.PullObject, node, run),
            make_confirm_message_received_fn_protobuf(client.ConfirmMessageReceived, node, run),
            return_type=Message,
            initial_backoff=_PAUSE_SECONDS,
        )
        vars(message.metadata)["_message_id"] = self._tree.object_id
        return message

    def _beat(self) -> bool:
        # Flower's own heartbeat ends the process when its task has expired.
        with contextlib.suppress(httpx.HTTPError):
            self._client.SendTaskHeartbeat(api.SendTaskHeartbeatRequest())
        return True

    def _log(self, outcome: str) -> None:
        kind = self._header.metadata.message_type
        logger.info("Run %d, %s: %s", self._context.run_id, kind, outcome)


@contextlib.contextmanager
def _logging_loss() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The task expires, and the SuperNode then tells the label holder.
        logger.warning("A message was lost, which the label holder will repeat: %s", error)
