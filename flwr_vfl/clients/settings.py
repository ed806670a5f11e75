"""What a party decides for itself. Nothing the label holder sends can change any of it."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from flwr_vfl.clients.levels import Levels, level_count
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.devices import DeviceName
from flwr_vfl.errors import InputError
from flwr_vfl.learners.settings import LearnerSettings
from flwr_vfl.plugins import Plugin, Reference
from flwr_vfl.protocol.messages import MAX_LEVELS, MAX_WIDTH

PRESETS: dict[str, dict[str, Any]] = {
    "off": {},
    "moderate": {"width": 8, "clip": 1.0, "noise": 0.05, "max_versions": 100},
    "strict": {"width": 6, "clip": 1.0, "noise": 0.2, "max_versions": 30},
}

# Whoever sets one of these wants a torch bottom, whatever the schedule's own learner is.
_OF_A_BOTTOM = {
    "bottom",
    "rotation",
    "rotation_width",
    "optimizer",
    "learning_rate",
    "decorrelation",
}

# A stored bottom can only be rebuilt with the values it was trained under.
_STRUCTURE = (
    "bottom",
    "width",
    "rotation",
    "rotation_width",
    "clip",
    "precision",
    "optimizer",
    "learner",
    "monotone",
    "levels",
)


def beyond_preset(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return `keys` without those that their preset gives, which would outrank another preset."""
    preset = PRESETS[keys.get("privacy", "off")]
    return {key: value for key, value in keys.items() if key not in preset or preset[key] != value}


def _checked_levels(value: Any) -> Any:
    if value is None:
        return "off"
    value = int(value) if isinstance(value, str) and value.isdecimal() else value
    if value not in ("auto", "off", *range(2, MAX_LEVELS + 1)):
        raise ValueError(f'it should be "auto", "off" or a number from 2 to {MAX_LEVELS}')
    return value


class PartySettings(ReadOptions, LearnerSettings):
    """How a party reads its data, trains its bottom and limits what it releases.

    ``docs/settings.md`` describes each key.
    """

    bottom: Plugin = Reference(use="mlp")
    width: int | None = Field(default=None, ge=1, le=MAX_WIDTH)
    rotation: Literal["auto", "input", "cut", "both", "none"] = "auto"
    rotation_width: PositiveInt | None = None
    optimizer: Literal["adam", "invariant-adam", "sgd"] = "adam"
    learning_rate: PositiveFloat = 3e-3
    precision: Literal["float32", "float64"] = "float32"
    device: DeviceName = "auto"
    hooks: tuple[Plugin, ...] = ()

    privacy: Literal["off", "moderate", "strict"] = "off"
    clip: PositiveFloat | None = None
    noise: float = Field(default=0.0, ge=0)
    decorrelation: float = Field(default=0.0, ge=0)
    max_versions: PositiveInt | None = None
    levels: Annotated[Levels, BeforeValidator(_checked_levels)] = "auto"
    max_versions_per_month: PositiveInt | None = 4
    reason_codes: dict[str, Annotated[str, Field(min_length=1, max_length=60)]] = Field(
        default_factory=dict
    )

    allow: Literal["both", "train", "predict"] = "both"
    max_ids: PositiveInt = 50_000_000
    max_ids_per_day: PositiveInt | None = None
    max_table_mb: float = Field(default=512, ge=0)
    max_request_mb: PositiveFloat = 2048
    private_matching_only: bool = False

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        given = {str(key).replace("-", "_"): value for key, value in values.items()}
        learner = {"learner": "bottom"} if given.keys() & _OF_A_BOTTOM else {}
        return PRESETS.get(str(given.get("privacy")), {}) | learner | given

    @model_validator(mode="after")
    def _noise_needs_its_guards(self) -> Self:
        if self.noise and (self.clip is None or self.max_versions is None):
            raise ValueError(
                "noise needs 'clip' and 'max_versions' too: without them the label holder could "
                "inflate the embeddings or average the noise away"
            )
        return self

    def stored(self) -> dict[str, Any]:
        """Return these settings as JSON, without where the data lies."""
        return self.model_dump(mode="json", include=set(PartySettings.model_fields))

    def for_model(self, stored: Mapping[str, Any], scores: int | None = None) -> "PartySettings":
        """Return these settings for a stored model: its own structure, and never less noise.

        The default of `levels` is for new models. One that is given also rules out a stored model
        that has more for its `scores`.

        Raises
        ------
        InputError
            If the model was trained to send more than these settings allow. Naming an old model
            would otherwise be the label holder's way round a new limit.
        """
        trained = PartySettings.parse(stored, "a stored model's settings")
        preset = PRESETS[self.privacy] if self.privacy != trained.privacy else {}
        clip = self.clip or preset.get("clip", math.inf)
        if (trained.clip or math.inf) > clip:
            raise InputError(
                f"This model was trained without a 'clip' of {clip:g} or less, so it cannot keep "
                "to the release limits that are now set. Train a new model under them."
            )
        limit = level_count(self.levels, scores) if "levels" in self.model_fields_set else None
        if (level_count(trained.levels, scores) or math.inf) > (limit or math.inf):
            raise InputError(
                f"This model was trained without 'levels' of {limit} or fewer, so it cannot "
                "keep to the release limits that are now set. Train a new model under them."
            )
        fixed = {name: getattr(trained, name) for name in _STRUCTURE}
        for name in ("bottom", "learner"):
            if fixed[name].is_lost and not isinstance(getattr(self, name).use, str):
                del fixed[name]
        fixed["noise"] = max(self.noise, trained.noise)
        fixed["max_versions"] = self.max_versions or trained.max_versions
        return self.model_copy(update=fixed)


class Party(PartySettings):
    """One party's data and settings, as keyword arguments.

    Parameters
    ----------
    data
        A path, DataFrame, array, ``(ids, array)`` pair or torch Dataset; or a dict of these by
        data set name.
    """

    data: Any

    @property
    def datasets(self) -> Mapping[str, Any]:
        """The party's data sets by name. A single source is called ``"train"``."""
        return self.data if isinstance(self.data, Mapping) else {"train": self.data}
