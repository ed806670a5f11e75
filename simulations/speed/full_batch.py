"""The baseline with the protocol of Flower's vertical example: two exchanges per full-batch step.

The first fetches every row's embedding, and the second delivers the gradients. It is given what
flwr_vfl is not: rows that are matched already, and that stay in the actors' memory.
"""

import time

import torch
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from torch import Tensor, nn

from flwr_vfl.models.passes import (
    build_optimizer,
    forward_frozen,
    load_training_state,
    training_state,
)
from flwr_vfl.protocol.wire import address
from simulations.speed.workload import Clock, Reading, Workload, accuracy

_LEARNING_RATE = 1e-2
# Few enough rows for the processor's cache. The gradients of the parts add up.
_ROWS_AT_ONCE = 2048


def add_party_handlers(app: ClientApp, workload: Workload) -> None:
    """Make partition ``i`` of `app` answer for the ``i``-th party."""
    loaded: dict[str, tuple[Tensor, Tensor]] = {}

    def restore(context: Context) -> tuple[nn.Module, torch.optim.Optimizer, tuple[Tensor, Tensor]]:
        party = list(workload.parties)[int(context.node_config["partition-id"])]
        if party not in loaded:
            loaded[party] = workload.inputs(party)
        bottom = workload.bottom(party, loaded[party][0])
        optimizer = build_optimizer(bottom, "adam", _LEARNING_RATE)
        if saved := context.state.array_records.get("bottom"):
            load_training_state(bottom, optimizer, saved.to_torch_state_dict())
        return bottom, optimizer, loaded[party]

    @app.query("embed")
    def embed(message: Message, context: Context) -> Message:
        bottom, _, parts = restore(context)
        train, validation = (forward_frozen(bottom, rows) for rows in parts)
        return Message(_pack(train=train, validation=validation), reply_to=message)

    @app.train("apply")
    def apply(message: Message, context: Context) -> Message:
        bottom, optimizer, (inputs, _) = restore(context)
        gradients = _unpack(message)["gradient"].split(_ROWS_AT_ONCE)
        for rows, gradient in zip(inputs.split(_ROWS_AT_ONCE), gradients, strict=True):
            bottom(rows).backward(gradient)
        optimizer.step()
        context.state["bottom"] = ArrayRecord(training_state(bottom, optimizer))
        return Message(RecordDict(), reply_to=message)


def full_batch(workload: Workload, grid: Grid, steps: int) -> list[Reading]:
    """Train until the goal, or for `steps`."""
    clock, (targets, held_out), head = Clock(), workload.targets, workload.head()
    optimizer = build_optimizer(head, "adam", _LEARNING_RATE)
    for step in range(steps + 1):
        replies = exchange(grid, "query.embed", [RecordDict() for _ in workload.parties])
        sent = [_unpack(reply) for reply in replies]
        score = accuracy(head, [arrays["validation"] for arrays in sent], held_out)
        if clock.read(score, 2 * step + 1).accuracy >= workload.goal or step == steps:
            break
        blocks = [arrays["train"].requires_grad_() for arrays in sent]
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(torch.cat(blocks, 1)), targets).backward()
        optimizer.step()
        gradients = [block.grad for block in blocks if block.grad is not None]
        exchange(grid, "train.apply", [_pack(gradient=gradient) for gradient in gradients])
    return clock.readings


def exchange(grid: Grid, message_type: str, contents: list[RecordDict]) -> list[Message]:
    """Send the nodes one content each, and return their replies in the same order."""
    pairs = zip(contents, sorted(grid.get_node_ids()), strict=True)
    waiting = set(grid.push_messages([address(c, message_type, node) for c, node in pairs]))
    replies: list[Message] = []
    # Polled, as flwr_vfl does, so that Flower's pauses count against neither.
    while waiting:
        time.sleep(0.01)
        replies += grid.pull_messages(set(waiting))
        waiting -= {reply.metadata.reply_to_message_id for reply in replies}
    return sorted(replies, key=lambda reply: reply.metadata.src_node_id)


def _pack(**tensors: Tensor) -> RecordDict:
    return RecordDict({"arrays": ArrayRecord(tensors)})


def _unpack(message: Message) -> dict[str, Tensor]:
    return message.content.array_records["arrays"].to_torch_state_dict()
