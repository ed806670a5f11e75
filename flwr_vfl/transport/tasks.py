"""What a `Federation` has under way with one party."""

import math
from dataclasses import dataclass, field

from flwr.app import Message

from flwr_vfl.errors import PartyError


@dataclass(eq=False)
class Search:
    """The search for one party's node. The times are those of ``time.monotonic``."""

    party: str
    began: float
    found: float = math.inf
    has_called: bool = False
    is_announced: bool = False


@dataclass(eq=False)
class Delivery:
    """One party's request, until it is answered.

    Attributes
    ----------
    id : str
        Of the message whose reply is awaited, or empty if the request is to be sent.
    nodes : dict
        The node of every message sent for it. A reply to any of them will do.
    pending : str
        Of the request, if the party has said that it is at work on it.
    """

    party: str
    message: Message
    id: str = ""
    node: int = 0
    nodes: dict[str, int] = field(default_factory=dict)
    pending: str = ""
    sent_at: float = 0.0
    silent_at: float = math.inf
    failing_since: float | None = None
    failure: str = ""
    refusals: int = 0


Task = Search | Delivery
# A search ends with None and a delivery with its reply, unless they fail.
Outcome = Message | PartyError | None
