"""What the label holder has settled before any team starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from flwr_vfl.hooks.pipeline import Pipeline
from flwr_vfl.models.task import Task
from flwr_vfl.randomness import derive_key
from flwr_vfl.schedules.overlap import Overlap
from flwr_vfl.settings import Settings


class ScheduleSettings(Settings):
    """The label holder's keys that schedules read. ``docs/settings.md`` describes each."""

    batch_size: PositiveInt = 128
    early_stopping: int = Field(default=3, ge=0)
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: PositiveFloat = 3e-3


@dataclass(frozen=True)
class TeamPlan:
    """All that a team may know of the training. Rows are the label holder's, sorted by id.

    Attributes
    ----------
    targets, weights : Tensor
        What the parties are trained against. Under ``label_epsilon`` the targets are flipped.
    trusted : sequence of str
        The parties that are assumed never to lie.
    """

    settings: ScheduleSettings
    task: Task
    targets: Tensor
    weights: Tensor | None
    overlap: Overlap
    pipeline: Pipeline
    trusted: Sequence[str]
    secret: bytes
    rounds: int

    def key(self, parties: Sequence[str]) -> bytes:
        """Return the secret that all of one team's random draws derive from."""
        return derive_key(self.secret, "team", *parties)
