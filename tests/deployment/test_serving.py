"""``flwr-vfl serve`` against a stand-in for a SuperNode's Runtime API."""

from unittest import mock

import httpx
import pytest
from flwr.app import Context, RecordDict
from flwr.common.serde import context_to_proto, message_to_proto
from flwr.proto import runtime_pb2 as api
from flwr.proto.message_pb2 import ObjectTree

from flwr_vfl import VflError
from flwr_vfl.deployment import serving
from flwr_vfl.protocol.envelope import HELLO
from flwr_vfl.protocol.refusals import Refusal
from flwr_vfl.protocol.wire import address


@pytest.mark.parametrize("failure", [RuntimeError, SystemExit, MemoryError])
def test_a_message_that_is_late_for_its_task_and_then_fails_gets_a_reply(monkeypatch, failure):
    for name in ("task_id", "run_id", "node_id"):
        monkeypatch.setattr(serving.TaskIdentity, f"_{name}", None)
    message, task = address(RecordDict(), HELLO, 7), mock.Mock()
    vars(message.metadata)["_message_id"] = "the request"
    whole = api.PullAppMessagesResponse(
        messages_list=[message_to_proto(message)], message_object_trees=[ObjectTree()]
    )
    task.PullMessages.side_effect = [api.PullAppMessagesResponse(), whole]
    context = context_to_proto(Context(1, 7, {}, RecordDict(), {}))
    task.PullTaskInput.return_value = api.PullTaskInputResponse(context=context, task_id=1)
    monkeypatch.setattr(serving, "_download", mock.Mock(side_effect=failure))
    monkeypatch.setattr(serving, "push_message", pushed := mock.Mock())
    serving.answer_task(task, mock.Mock())
    reply = pushed.call_args.args[1]
    assert (reply.error.code, reply.metadata.reply_to_message_id) == (Refusal.FAILED, "the request")


def answered(status):
    request = httpx.Request("POST", "http://127.0.0.1:1")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(status))


def test_only_an_absent_node_is_called_waited_for():
    assert serving._explain(httpx.ConnectError(""), 1).startswith("Waiting")
    assert "failed (HTTP 500)" in serving._explain(answered(500), 1)
    with pytest.raises(VflError, match="no SuperNode"):
        serving._explain(answered(404), 1)
