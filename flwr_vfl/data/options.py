"""How to read one side's file. This module stays free of heavy imports."""

import io
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from flwr_vfl.settings import Settings

ColumnKind = Literal[
    "number", "category", "boolean", "date", "time", "tags", "text", "image", "raw", "ignore"
]
DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal[".", ","]


def _as_codes(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    # Text, so that TOML's dates can be stored as JSON.
    return tuple(map(str, value if isinstance(value, list | tuple) else [value]))


Codes = Annotated[tuple[str, ...], BeforeValidator(_as_codes)]
Moment = Annotated[str, BeforeValidator(lambda v: v.isoformat() if isinstance(v, date) else v)]
Model = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v)]

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}


class ReadOptions(Settings):
    """How to read a file of features. Whatever is left as None is worked out from the file.

    ``docs/settings.md`` describes each key.
    """

    id: str | tuple[str, ...] = "id"
    normalize_ids: bool = False
    columns: dict[str, ColumnKind] = Field(default_factory=dict)
    rename: dict[str, str] = Field(default_factory=dict)
    placeholders: Codes | dict[str, Codes] = ()
    separator: str | None = None
    encoding: str | None = None
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    sheet: str | None = None
    time: str | None = None
    until: Moment | dict[str, Moment] | None = None
    text_encoder: Model | None = None
    image_encoder: Model | None = None
    max_categories: int = Field(default=10_000, ge=1)
    max_rows: int = Field(default=20_000_000, ge=1)
    max_columns: int = Field(default=100_000, ge=1)
    max_cell_length: int = Field(default=1_000_000, ge=1, lt=2**31 - 1)
    max_megabytes: int = Field(default=8_000, ge=1)
    max_pixels: int = Field(default=64_000_000, ge=1, le=89_000_000)  # Pillow warns past that.

    @property
    def id_columns(self) -> tuple[str, ...]:
        """The id's columns, as a tuple even when there is one."""
        return (self.id,) if isinstance(self.id, str) else self.id

    @property
    def verbatim_columns(self) -> tuple[str, ...]:
        """The columns whose spelling matters, which a reader must not turn into numbers."""
        return self.id_columns

    @field_validator("id", "target", check_fields=False)
    @classmethod
    def _names_differ(cls, names: str | tuple[str, ...]) -> str | tuple[str, ...]:
        if not isinstance(names, str) and (not names or len(set(names)) < len(names)):
            raise ValueError("name at least one column, and each only once")
        return names

    @field_validator("sheet", "positive", mode="before", check_fields=False)
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        value = value.item() if hasattr(value, "item") else value
        return str(value) if isinstance(value, int | float) else value

    @field_validator("separator")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        if value is None:
            return None
        value = _SEPARATOR_NAMES.get(value.lower(), value)
        if len(value) != 1 or not value.isascii() or value in '"\r\n\0':
            raise ValueError("give one character, such as ';', or the word 'tab'")
        return value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding="utf-8" if value is None else value)
        except LookupError:
            raise ValueError("name a text encoding, such as 'utf-8' or 'cp1252'") from None
        return value


class LabelOptions(ReadOptions):
    """How to read the label holder's file. ``docs/settings.md`` describes each key."""

    target: str | tuple[str, ...]
    task: Literal["auto", "binary", "multiclass", "regression"] = "auto"
    positive: str | None = None
    merge_labels: dict[str, str] = Field(default_factory=dict)
    split_column: str | None = None
    weight: str | None = None
    group: str | None = None

    @property
    def target_columns(self) -> tuple[str, ...]:
        """The target's columns, as a tuple even when there is one."""
        return (self.target,) if isinstance(self.target, str) else self.target

    @property
    def verbatim_columns(self) -> tuple[str, ...]:
        """The columns whose spelling matters, which a reader must not turn into numbers."""
        group = None if self.group in self.id_columns else self.group
        roles = tuple(name for name in (self.split_column, self.weight, group) if name is not None)
        return self.id_columns + self.target_columns + roles

    @model_validator(mode="after")
    def _roles_differ(self) -> Self:
        if len(set(self.verbatim_columns)) < len(self.verbatim_columns):
            raise ValueError("id, target, weight, group and split_column need different columns")
        if self.group is not None and self.split_column is not None:
            raise ValueError("group and split_column each decide the split. Keep one of them")
        return self
