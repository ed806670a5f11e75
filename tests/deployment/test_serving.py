"""``flwr-vfl serve`` against a stand-in for a SuperNode's Runtime API."""

from unittest import mock

import httpx
import pytest
from flwr.app import Context, Message, RecordDict
from flwr.common.constant import SubStatus
from flwr.common.serde import context_to_proto, message_to_proto
from flwr.proto import runtime_pb2 as api
from flwr.proto.message_pb2 import PullObjectResponse
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree

from flwr_vfl import VflError
from flwr_vfl.deployment import node_tasks, serving
from flwr_vfl.protocol.envelope import HELLO
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.protocol.wire import address


@pytest.fixture
def replies(monkeypatch):
    """Return the list of replies that the node is given."""
    for name in ("task_id", "run_id", "node_id"):
        monkeypatch.setattr(node_tasks.TaskIdentity, f"_{name}", None)
    given = []
    monkeypatch.setattr(node_tasks, "push_message", lambda _, reply, __: given.append(reply))
    return given


def offered(run, *, has_arrived=True):
    """Return a task's client and its request's id. The header comes at the second asking."""
    message, task = address(RecordDict(), HELLO, 7), mock.Mock()
    vars(message.metadata)["_run_id"] = run
    objects = {id_: one.deflate() for id_, one in get_all_nested_objects(message).items()}
    tree = get_object_tree(message)
    vars(message.metadata)["_message_id"] = tree.object_id
    header = api.PullAppMessagesResponse(
        messages_list=[message_to_proto(message)], message_object_trees=[tree]
    )
    task.PullMessages.side_effect = [api.PullAppMessagesResponse(), header]
    context = context_to_proto(Context(run, 7, {}, RecordDict(), {}))
    task.PullTaskInput.return_value = api.PullTaskInputResponse(context=context, task_id=run)
    task.has_arrived = has_arrived
    task.PullObject.side_effect = lambda request: PullObjectResponse(
        object_found=True,
        object_available=task.has_arrived,
        object_content=objects[request.object_id] if task.has_arrived else b"",
    )
    return task, tree.object_id


def echo(message, context):
    return Message(message.content, reply_to=message)


@pytest.mark.parametrize("failure", [RuntimeError, SystemExit, MemoryError])
def test_a_message_that_is_late_for_its_task_and_then_fails_gets_a_reply(replies, failure):
    inbox, (task, request) = node_tasks.Inbox(mock.Mock(side_effect=failure)), offered(1)
    inbox.take(task)
    assert inbox.answer_arrived()
    (reply,) = replies
    assert (reply.error.code, reply.metadata.reply_to_message_id) == (Refusal.FAILED, request)


@pytest.mark.parametrize("order", [1, -1])
def test_a_message_that_never_arrives_holds_up_no_other_and_gets_no_reply(replies, order):
    inbox = node_tasks.Inbox(echo)
    (stopped, _), (slow, request) = (offered(run, has_arrived=False) for run in (1, 2))
    for task in (stopped, slow)[::order]:
        inbox.take(task)
        assert not inbox.answer_arrived()
    slow.has_arrived = True
    assert inbox.answer_arrived()
    assert not inbox.answer_arrived()
    assert [(r.has_content(), r.metadata.reply_to_message_id) for r in replies] == [(True, request)]
    for task, status in ((stopped, SubStatus.FAILED), (slow, SubStatus.COMPLETED)):
        assert task.PushTaskOutput.call_args.args[0].sub_status == status
        task.close.assert_called_once()


def test_a_task_of_a_node_that_has_died_is_dropped(replies):
    inbox, (task, _) = node_tasks.Inbox(echo), offered(1, has_arrived=False)
    inbox.take(task)
    task.PullObject.side_effect = httpx.ConnectError("refused")
    inbox.answer_arrived()
    inbox.answer_arrived()
    assert (task.PullObject.call_count, task.close.call_count, replies) == (1, 1, [])


def answered(status):
    request = httpx.Request("POST", "http://127.0.0.1:1")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(status))


def test_only_an_absent_node_is_called_waited_for():
    assert serving._explain(httpx.ConnectError(""), 1).startswith("Waiting")
    assert "failed (HTTP 500)" in serving._explain(answered(500), 1)
    with pytest.raises(VflError, match="no SuperNode"):
        serving._explain(answered(404), 1)
