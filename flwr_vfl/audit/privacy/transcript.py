"""A record of all embeddings and gradients sent between the label holder and one party."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from flwr.app import Context, Message
from torch import Tensor

from flwr_vfl.protocol.messages import Embeddings, Finish, Start, Step
from flwr_vfl.protocol.wire import unpack
from flwr_vfl.schedules import SCHEDULES, unpack_request
from flwr_vfl.simulation.runtimes.local import LocalGrid

_TRAINING = {kind.message_type: kind for kind in (Start, Step, Finish)}

Entry = tuple[Tensor, Tensor]
"""Row numbers ``[n]`` and one vector for each, ``[n, width]``."""


@dataclass
class Transcript:
    """One party's side of a training, as decoded from the wire.

    Rows are numbered as in the ``Start`` request: training, then validation, then test rows.

    Attributes
    ----------
    integers : Tensor
        The gradient that sums were taken against. A real party sees it only encrypted.
    """

    train_rows: int = 0
    validation_rows: int = 0
    released: list[Entry] = field(default_factory=list)
    received: list[Entry] = field(default_factory=list)
    integers: Tensor = field(default_factory=lambda: torch.zeros(0))
    _awaiting: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))

    def add(self, request: Start | Step | Finish, reply: Embeddings) -> None:
        """Record one request and its reply."""
        if isinstance(request, Finish):
            self.released.append((torch.arange(len(reply.embeddings)), reply.embeddings))
            return
        if isinstance(request, Start):
            self.train_rows, self.validation_rows = request.train_rows, request.validation_rows
        elif (gradient := vars(request)["gradient"]) is not None:
            self.received.append((self._awaiting, gradient))
        elif (integers := vars(request)["integers"]) is not None:
            self.integers = integers
        batch = vars(request).get("batch")
        self._awaiting = torch.arange(self.train_rows) if batch is None else batch.long()
        # The one-shot schedule starts without a release.
        if len(reply.embeddings):
            self.released.append((self._awaiting, reply.embeddings))
        if reply.validation is not None:
            rows = self.train_rows + torch.arange(self.validation_rows)
            self.released.append((rows, reply.validation))

    def embeddings(self, rows: Tensor) -> Tensor:
        """Return what the party released of `rows`, ``[releases, rows, width]``, oldest first."""
        return _history(self.released, rows)

    def gradients(self, rows: Tensor) -> Tensor:
        """Return what the party was sent for `rows`, ``[epochs, rows, width]``, oldest first."""
        return _history(self.received, rows)


def eavesdrop(
    grid: LocalGrid, on_request: Callable[[Start | Step | Finish], None] = lambda request: None
) -> dict[str, Transcript]:
    """Return a mapping that fills with each party's transcript as a training runs on `grid`.

    `on_request` sees each request of the training before its party does.
    """
    transcripts: dict[str, Transcript] = {}
    dispatch, pull = grid.dispatch, grid.pull_messages
    requests: dict[str, Start | Step | Finish] = {}

    def note_request(message: Message, context: Context) -> None:
        if kind := _TRAINING.get(message.metadata.message_type):
            request = unpack_request(kind, message.content)
            assert isinstance(request, Start | Step | Finish)
            requests[message.metadata.message_id] = request
            on_request(request)
        dispatch(message, context)

    def note_replies(message_ids: list[str]) -> list[Message]:
        replies = list(pull(message_ids))
        for reply in replies:
            request = requests.pop(reply.metadata.reply_to_message_id, None)
            if request is not None and reply.has_content():
                transcript = transcripts.setdefault(request.party, Transcript())
                kind = (
                    Embeddings if isinstance(request, Finish) else SCHEDULES[request.schedule].reply
                )
                transcript.add(request, unpack(kind, reply.content))
        return replies

    vars(grid).update(dispatch=note_request, pull_messages=note_replies)
    return transcripts


def _history(entries: list[Entry], rows: Tensor) -> Tensor:
    """Stack each row's vectors. A row with more vectors than the rest ends with its newest."""
    numbers, vectors = [], []
    for among, values in entries:
        wanted = torch.isin(among, rows)
        numbers.append(among[wanted])
        vectors.append(values[wanted])
    ordered, order = torch.cat(numbers).sort(stable=True)
    first, end = (torch.searchsorted(ordered, rows, right=right) for right in (False, True))
    index = first + torch.arange(int((end - first).min()))[:, None]
    index[-1] = end - 1
    return torch.cat(vectors)[order[index]]
