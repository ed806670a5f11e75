"""What the rest of the library knows about a schedule."""

from dataclasses import dataclass
from typing import Any

from flwr_vfl.protocol.encoding import Encoding
from flwr_vfl.protocol.messages import Embeddings, Start, Step
from flwr_vfl.schedules.party import PartySchedule
from flwr_vfl.schedules.team import Team


@dataclass(frozen=True)
class Schedule:
    """Both halves of a schedule, and the messages between them.

    Attributes
    ----------
    team, party : type
        The label holder's half and the party's.
    start, step, reply : type
        The messages, with this schedule's own fields.
    wire : str
        How its arrays travel, unless the settings say otherwise.
    rounds : int, optional
        How many rounds it takes, if the settings have no say.
    sends_scores : bool
        Whether a party's embedding is its own score of the row: a log-odds, or one per class.
    """

    team: type[Team]
    party: type[PartySchedule[Any]]
    step: type[Step]
    start: type[Start] = Start
    reply: type[Embeddings] = Embeddings
    wire: Encoding = "lossless"
    rounds: int | None = None
    sends_scores: bool = False
