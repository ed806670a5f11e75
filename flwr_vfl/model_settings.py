"""The label holder's settings, which a training takes and its model keeps."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BeforeValidator, Field, PositiveFloat, StrictBool, model_validator
from torch import Tensor

from flwr_vfl.data.options import LabelOptions
from flwr_vfl.devices import choose_device
from flwr_vfl.errors import InputError
from flwr_vfl.heads.final import FinalHead, HeadPlan
from flwr_vfl.heads.network import NetworkHead
from flwr_vfl.heads.points import PointsHead
from flwr_vfl.learners.settings import LearnerSettings
from flwr_vfl.models.task import LossName, Task
from flwr_vfl.plugins import Plugin, Reference
from flwr_vfl.protocol.encoding import Encoding
from flwr_vfl.protocol.messages import MAX_WIDTH, NAME_PATTERN, Name
from flwr_vfl.schedules import SCHEDULES, ScheduleName
from flwr_vfl.schedules.plan import OWN_FEATURES as OWN_FEATURES
from flwr_vfl.schedules.plan import ScheduleSettings
from flwr_vfl.settings import suggest
from flwr_vfl.transport.settings import Connection

DEFAULT_ROUNDS = 12
_SCORECARD = {"head": "additive", "learner": "trees"}

Defense = Literal["rvfr", "none", "rvfr-paper", "rvfr-converged", "laplace", "sparsify", "vflip"]


def _split_names(value: Any) -> Any:
    # Flower's run config has no lists.
    if isinstance(value, str):
        return tuple(name.strip() for name in value.split(",") if name.strip())
    return value


Names = Annotated[tuple[str, ...], BeforeValidator(_split_names)]


class StrategySettings(LabelOptions, LearnerSettings, ScheduleSettings, Connection):
    """How the label holder reads its labels, trains and defends the model.

    ``docs/settings.md`` describes each key.
    """

    model: Name = "default"
    base: str | None = None
    dataset: Name = "train"
    threshold: float = Field(default=0.5, gt=0, lt=1)
    loss: Literal["auto"] | LossName = "auto"
    validation_share: float = Field(default=0.1, ge=0, lt=1)
    test_share: float = Field(default=0.2, ge=0, lt=1)

    defense: Defense = "rvfr"
    liars: int = Field(default=1, ge=0, le=4)
    trusted: Names = ()
    overrule: Literal["auto", "always", "never"] = "auto"
    label_epsilon: PositiveFloat | None = None
    hooks: tuple[Plugin, ...] = ()
    scorecard: StrictBool = False
    max_influence: PositiveFloat | None = None

    schedule: ScheduleName = "one-shot"
    head: Plugin = Reference(use="mlp")
    precision: Literal["float32", "float64"] = "float32"
    wire: Encoding = "lossless"
    max_width: int = Field(default=1024, ge=1, le=MAX_WIDTH)

    @model_validator(mode="before")
    @classmethod
    def _apply_presets(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        if values.get("scorecard") is True:
            values = _SCORECARD | dict(values)
        schedule = SCHEDULES.get(str(values.get("schedule")))
        return {"wire": schedule.wire, **values} if schedule else values

    @model_validator(mode="after")
    def _influence_needs_points(self) -> Self:
        if self.max_influence and not self.head_kind.has_points:
            raise ValueError(
                "max_influence bounds points, so needs --scorecard or head = 'additive'"
            )
        return self

    @model_validator(mode="after")
    def _budget_needs_sums(self) -> Self:
        usual = ScheduleSettings.model_fields["gradient_epsilon"].default
        if self.gradient_epsilon not in (usual, "off") and self.sums_epsilon is None:
            raise ValueError(
                f"the {self.schedule} schedule sends gradients in the clear, so gradient_epsilon "
                "would protect nothing. Remove one of the two, or use label_epsilon"
            )
        return self

    @property
    def sums_epsilon(self) -> float | None:
        """The budget of each party's noisy sums, or None if the gradient goes in the clear."""
        is_clear = self.gradient_epsilon == "off" or not SCHEDULES[self.schedule].sends_scores
        return None if is_clear else float(self.gradient_epsilon)

    @property
    def hides_labels(self) -> bool:
        """Whether what the parties are sent is differentially private in the labels."""
        return self.sums_epsilon is not None or self.label_epsilon is not None

    @property
    def head_kind(self) -> type[FinalHead]:
        """The kind of final head that `head` names."""
        is_additive = isinstance(self.head.use, str) and self.head.use == "additive"
        return PointsHead if is_additive else NetworkHead

    def build_head(self, widths: Mapping[str, int], task: Task, like: Tensor) -> FinalHead:
        """Return the unfitted final head, after checking that it fits these blocks."""
        self.check_task(task.kind)
        trusted, takes_scores = (*self.trusted, OWN_FEATURES), SCHEDULES[self.schedule].sends_scores
        plan = HeadPlan(self.head, widths, task, takes_scores, self.max_influence, trusted)
        return self.head_kind(plan, like)

    @model_validator(mode="after")
    def _leave_rows_to_train_on(self) -> Self:
        if self.validation_share + self.test_share >= 1:
            raise ValueError("validation_share and test_share must add up to less than 1")
        return self

    def check_task(self, kind: str) -> None:
        """Refuse a threshold or a loss that a task of this kind would ignore."""
        if self.loss != "auto" and kind != "regression":
            raise InputError(
                f"'loss' is for regressions, and this task is {kind}. Remove it, or set task = "
                '"regression".'
            )
        if self.threshold != 0.5 and kind != "binary":
            raise InputError(f"'threshold' is for binary tasks, and this one is {kind}. Remove it.")

    def check_monotone(self, side: LearnerSettings, name: str) -> None:
        """Refuse a side's ``monotone`` if the prediction would not keep to it."""
        if side.monotone and not (
            self.head_kind.has_points and SCHEDULES[self.schedule].sends_scores
        ):
            raise InputError(
                f"'{name}' sets 'monotone', and only a scorecard's predictions keep to that. Set "
                "scorecard = true with the one-shot schedule, or leave it out."
            )

    def stored(self) -> dict[str, Any]:
        """Return these settings as JSON."""
        return self.model_dump(mode="json", include=set(StrategySettings.model_fields))


def checked_parties(parties: Sequence[str], settings: StrategySettings) -> list[str]:
    """Return the parties' names in the head's order, or say what is wrong with them."""
    names = sorted(_split_names(parties))
    if not names:
        raise InputError("There is no party. Name at least one.")
    for name in names:
        if not re.fullmatch(NAME_PATTERN, name) or name == OWN_FEATURES:
            raise InputError(
                f"{name!r:.80} cannot name a party. Use up to 64 letters, digits, spaces, dots, "
                f"hyphens and underscores, with no dot at the end, and not '{OWN_FEATURES}'; as in "
                "--party NAME=FILE."
            )
        # Names become folders, and some file systems ignore case.
        if [other.casefold() for other in names].count(name.casefold()) > 1:
            raise InputError(f"Two parties are named '{name}'. Name each, as in --party NAME=FILE.")
    for key, named in (("trusted", settings.trusted), ("pins", settings.pins)):
        for name in set(named) - {*names, OWN_FEATURES}:
            raise InputError(
                f"'{key}' names {name!r:.80}, which is no party. {suggest(name, names)}"
            )
    return names


def tensor_like(settings: StrategySettings) -> Tensor:
    """Return an empty tensor with the dtype and device that the settings ask for."""
    dtype = getattr(torch, settings.precision)
    return torch.zeros(0, dtype=dtype, device=choose_device(settings.device))
