"""What the label holder has settled before any team starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, PrivateAttr
from torch import Tensor

from flwr_vfl.hooks.pipeline import Pipeline
from flwr_vfl.models.task import Task
from flwr_vfl.randomness import derive_key
from flwr_vfl.schedules.overlap import Overlap
from flwr_vfl.settings import Settings

OWN_FEATURES = "label-holder"


class ScheduleSettings(Settings):
    """The label holder's keys that schedules read. ``docs/settings.md`` describes each."""

    gradient_epsilon: Annotated[float, Field(ge=0.01, le=100)] | Literal["off"] = 3.0
    batch_size: PositiveInt = 128
    early_stopping: int = Field(default=3, ge=0)
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: PositiveFloat = 3e-3
    # No key sets these, so that no deployment can.
    _is_simulated: bool = PrivateAttr(default=False)
    _encrypts: bool = PrivateAttr(default=True)

    def simulated(self, *, encrypts: bool) -> Self:
        """Return these settings for a training in which one user owns every side."""
        settings = self.model_copy()
        settings._is_simulated, settings._encrypts = True, encrypts
        return settings

    @property
    def is_simulated(self) -> bool:
        """Whether a secret gives the same noise in every training, so that a seed repeats one."""
        return self._is_simulated

    @property
    def encrypts(self) -> bool:
        """Whether the gradient is encrypted for the sums."""
        return self._encrypts


@dataclass(frozen=True)
class TeamPlan:
    """All that a team may know of the training. Rows are the label holder's, sorted by id.

    Attributes
    ----------
    targets, weights : Tensor
        What the parties are trained against. Under ``label_epsilon`` the targets are flipped.
    labels, label_weights : Tensor
        The same as they were read, since scaling would make each depend on all the others.
    own_targets, own_weights : Tensor
        The true ones, for the label holder's own features.
    trusted : sequence of str
        The parties that are assumed never to lie.
    """

    settings: ScheduleSettings
    task: Task
    targets: Tensor
    weights: Tensor | None
    labels: Tensor
    label_weights: Tensor | None
    own_targets: Tensor
    own_weights: Tensor | None
    overlap: Overlap
    pipeline: Pipeline
    trusted: Sequence[str]
    secret: bytes
    rounds: int
    model: str

    def noise_key(self, party: str) -> bytes:
        """Return the secret of the noise that a party gets. No two trainings share one."""
        return derive_key(
            self.secret, "noise", party, "" if self.settings.is_simulated else self.model
        )

    def key(self, parties: Sequence[str]) -> bytes:
        """Return the secret that all of one team's random draws derive from."""
        return derive_key(self.secret, "team", *parties)
