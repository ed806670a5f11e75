"""The requests a label holder may make of a party, and their replies.

A training is ``Hello``, ``Match``, ``Start``, any number of ``Step``, then ``Finish``. Each
schedule adds its own fields to ``Start`` and ``Step`` in subclasses. A prediction is one
``Lookup``. No request names a path, code or a party's setting.
"""

from typing import Annotated, ClassVar, Literal

import torch
from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from torch import Tensor

from flwr_vfl.protocol import envelope
from flwr_vfl.protocol.encoding import Encoding, Precision

MAX_WIDTH = 65_536
MAX_LEVELS = 256
# Names become folders, and are joined by "|" in the predictions file.
NAME_PATTERN = r"^\w(?:[\w .+()&,@=-]{0,62}[\w+)-])?$"

Matching = Literal["plain", "private"]


def array_of(dimensions: int, *dtypes: torch.dtype) -> AfterValidator:
    """Return the check of a field that is an array."""

    def check(tensor: Tensor) -> Tensor:
        if tensor.ndim != dimensions or tensor.dtype not in dtypes:
            raise ValueError("an array has the wrong type or number of dimensions")
        return tensor

    return AfterValidator(check)


Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{16,64}$")]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Rows = Annotated[Tensor, array_of(1, torch.int32)]
Gradient = Annotated[Tensor, array_of(2, torch.float32, torch.float64)]
Points = Annotated[Tensor, array_of(2, torch.uint8)]


class Payload(BaseModel):
    """The content of one message."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)


class Greeting(Payload):
    """The name a node answers to. If it `polls`, it answers long work with ``PENDING``."""

    party: Name
    polls: bool = False


class Matches(Payload):
    """Which of the queried ids a party holds, in the clear (`held`) or blinded.

    Either way the label holder gets a *handle* for each shared id, by which it names that row.
    """

    rows: Count
    held: Annotated[Tensor, array_of(1, torch.bool)] | None = None
    reblinded: Points | None = None
    offered: Points | None = None


class Embeddings(Payload):
    """A party's release. The strategy checks shapes and values, and masks what is unusable.

    Attributes
    ----------
    embeddings : Tensor
        Of the training rows, of one batch, or after ``Finish`` of every row.
    weights : str
        A keyed digest of the final weights, which ties a head to the bottoms it was fitted on.
    levels : int, optional
        After ``Finish``, the most distinct values that the party will ever send for this model.
    """

    width: Annotated[int, Field(ge=1, le=MAX_WIDTH)]
    embeddings: Tensor
    validation: Tensor | None = None
    weights: Digest | None = None
    levels: Annotated[int, Field(ge=2, le=MAX_LEVELS)] | None = None


class RowFormat(Payload):
    """Whose rows these are, and how to read them: `width` floats, and then any further bytes."""

    weights: Digest
    width: Annotated[int, Field(ge=1, le=MAX_WIDTH)]
    precision: Precision


class LookupReply(RowFormat):
    """For ids in the clear, which are `held` and their `rows`. For blinded ids, the rest.

    Attributes
    ----------
    table : str
        The name of the party's current sealed table, which is its public key.
    evaluated : Tensor
        The blinded ids under that table's key, with proofs.
    rows : Tensor
        That whole table, unless the request named it.
    """

    held: Annotated[Tensor, array_of(1, torch.bool)] | None = None
    rows: Points | None = None
    table: Digest | None = None
    evaluated: Annotated[Tensor, array_of(1, torch.uint8)] | None = None


class Request(Payload):
    """A message from the label holder."""

    message_type: ClassVar[str]
    reply: ClassVar[type[Payload]] = Embeddings


class Hello(Request):
    """Ask a node which party it is. It goes to every node, so it carries nothing."""

    message_type = envelope.HELLO
    reply = Greeting


class Match(Request):
    """Match ids, given as JSON text (`ids`) or blinded, against one of the party's data sets."""

    message_type = envelope.MATCH
    reply = Matches

    token: Digest
    dataset: Name
    ids: Annotated[Tensor, array_of(1, torch.uint8)] | None = None
    blinded: Points | None = None


class ModelRequest(Request):
    """A request about one model. `manifest` is the digest of the job that trained it."""

    party: Name
    model: Digest
    manifest: Digest


class TrainingRequest(ModelRequest):
    """A numbered request. Each resumption is a new `attempt`, and `number` counts within it."""

    attempt: Count
    number: Count


class Start(TrainingRequest):
    """Create version 0 of a bottom for the rows found by the match whose token is `model`.

    Attributes
    ----------
    handles : Tensor
        The training rows, then the validation rows, then the test rows.
    proof : str
        A digest of those rows' ids, which shows that the label holder knows them all.
    name : str
        The label holder's name for the model. A party only ever shows it.
    """

    message_type = envelope.START

    schedule: Name
    name: Name
    encoding: Encoding
    handles: Rows
    proof: Digest
    train_rows: Count
    validation_rows: Count


class Step(TrainingRequest):
    """Make version ``version + 1`` from `version`.

    Attributes
    ----------
    keep : tuple of int
        Earlier versions that the label holder may return to: its best and its checkpoint.
    """

    message_type = envelope.STEP

    schedule: Name
    version: Count
    keep: Annotated[tuple[Count, ...], Field(max_length=4)] = ()

    @property
    def completes_round(self) -> bool:
        """Whether the party sends validation embeddings too, and puts the new version on disk."""
        return True


class Finish(TrainingRequest):
    """Freeze the bottom at `version`, and embed every matched row with it."""

    message_type = envelope.FINISH

    version: Count


class Lookup(ModelRequest):
    """Get a finished model's rows for ids, given as JSON text (`ids`) or blinded.

    Attributes
    ----------
    table : str, optional
        The sealed table that the label holder already has.
    repeated : int
        How many more ids it scores with keys to that table that it got before.
    """

    message_type = envelope.LOOKUP
    reply = LookupReply

    token: Digest
    dataset: Name
    ids: Annotated[Tensor, array_of(1, torch.uint8)] | None = None
    blinded: Points | None = None
    table: Digest | None = None
    repeated: Count = 0


REQUESTS: tuple[type[Request], ...] = (Hello, Match, Start, Step, Finish, Lookup)
