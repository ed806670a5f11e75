"""Users' own modules, hooks and attacks, named in a side's own settings and never in a message."""

import copy
import functools
import importlib
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any, TypeVar, cast

from pydantic import BeforeValidator, Field, PlainSerializer, TypeAdapter, field_validator

from flwr_vfl.errors import InputError
from flwr_vfl.log import logger
from flwr_vfl.settings import Settings

T = TypeVar("T")
_IN_MEMORY = "<object>"
_LIBRARY_HOOKS = "flwr_vfl.defenses"


class Reference(Settings):
    """What to build, and the JSON settings to build it with.

    `use` is ``"module:attribute"``, a built-in name, or from Python a class, factory or instance.
    """

    use: Annotated[Any, PlainSerializer(lambda use: _name_of(use), when_used="json")]
    settings: dict[str, Any] = Field(default_factory=dict)

    @field_validator("settings")
    @classmethod
    def _can_be_stored(cls, settings: dict[str, Any]) -> dict[str, Any]:
        try:
            TypeAdapter(dict[str, Any]).dump_json(settings)
        except ValueError as error:
            raise ValueError(
                f"they are saved with the model, so should be JSON ({error})"
            ) from None
        return settings

    @property
    def is_lost(self) -> bool:
        """Whether this was read from disk and stands for an object that only its program has."""
        return isinstance(self.use, str) and self.use.startswith(_IN_MEMORY)

    @property
    def is_library_hook(self) -> bool:
        """Whether this is one of `flwr_vfl.defenses`, which any later program can rebuild."""
        return isinstance(self.use, str) and self.use.startswith(f"{_LIBRARY_HOOKS}:")

    @property
    def name(self) -> str:
        """The name of the class, factory or built-in, without its module."""
        return re.split("[:.]", _name_of(self.use).removeprefix(_IN_MEMORY))[-1]

    def build(
        self, expected: type[T], *arguments: Any, built_in: Mapping[str, Any] | None = None
    ) -> T:
        """Return a new instance of `expected`. A factory gets `arguments`, then the settings."""
        source = self.resolve(built_in or {})
        if isinstance(source, expected):
            if self.settings:
                logger.warning(
                    "The settings %s are ignored, because this %s is already built. Pass its "
                    "class with them, or give them to its constructor.",
                    self.settings,
                    type(source).__name__,
                )
            return copy.deepcopy(source)
        try:
            built = source(*arguments, **self.settings)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"Cannot build {_name_of(self.use)}: {error}. It is called with "
                f"{len(arguments)} positional arguments and the settings {self.settings}."
            ) from error
        if not isinstance(built, expected):
            raise InputError(
                f"{_name_of(self.use)} gave a {type(built).__name__}, not a {expected.__name__}."
            )
        return built

    def resolve(self, built_in: Mapping[str, Any]) -> Any:
        """Return the class, factory or instance that this names."""
        if not isinstance(self.use, str):
            return self.use
        if self.is_lost:
            raise InputError(
                f"This model was trained with a {self.use.removeprefix(_IN_MEMORY)} passed from "
                "Python. Pass it again to predict, or train with it named as 'module:attribute'."
            )
        if self.use in built_in:
            return built_in[self.use]
        module, colon, attribute = self.use.partition(":")
        if not colon:
            choices = "".join(f"'{name}', " for name in built_in)
            raise InputError(f"Unknown name '{self.use}'. Use {choices}'module:attribute'.")
        try:
            return functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"Cannot import '{self.use}': {error}. Install the module or add it to PYTHONPATH."
            ) from error


def _name_of(use: Any) -> str:
    if isinstance(use, str):
        return use
    module, name = getattr(use, "__module__", "__main__"), getattr(use, "__qualname__", None)
    if name and "<" not in name and module != "__main__":
        return f"{module}:{name}"
    return _IN_MEMORY + (name or type(use).__name__)


def _as_reference(value: Any) -> Any:
    if isinstance(value, Reference):
        return value
    keys = dict(value) if isinstance(value, Mapping) else {"use": value}
    use = keys.get("use")
    kind = use if isinstance(use, type) else type(use)
    if kind.__module__.startswith(f"{_LIBRARY_HOOKS}.") and (use is kind or "settings" not in keys):
        keys["use"] = f"{_LIBRARY_HOOKS}:{kind.__name__}"
        keys |= {} if use is kind else {"settings": asdict(cast(Any, use))}
    return keys


Plugin = Annotated[Reference, BeforeValidator(_as_reference)]
