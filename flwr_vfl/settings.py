"""The base of every group of settings: validation errors name the key and the nearest right one."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from flwr_vfl.errors import InputError

# Pydantic's words for these mean little to someone who writes TOML.
_REASONS = {
    "tuple_type": "it should be a list, as in [...]",
    "dict_type": "it should be a table of keys",
    "model_type": "it should be a table of keys",
    "path_type": "it should be a path",
    "string_pattern_mismatch": "use up to 64 letters, digits, spaces, dots, hyphens or underscores",
}


class Settings(BaseModel):
    """Immutable, validated settings. Keys may be written with hyphens or underscores."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise _as_input_error(type(self), error, f"{type(self).__name__}()") from None

    # Or pydantic would validate nested settings through it, and their errors would lose the path.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str) -> Self:
        """Validate `values`, or raise an `InputError` that starts with `where`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise _as_input_error(cls, error, where) from None

    @model_validator(mode="before")
    @classmethod
    def _accept_hyphens(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            return {str(key).replace("-", "_"): value for key, value in values.items()}
        return values


def read_toml(path: Path) -> dict[str, Any]:
    """Return the tables of a settings file."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct that line.") from error


def beside(config: Path, name: str | Path) -> Path:
    """Return the file or folder that the settings file `config` calls `name`."""
    return config.parent / Path(name).expanduser()


def local_encoders(config: Path, keys: Mapping[str, Any]) -> dict[str, str]:
    """Return the full paths of the encoders in `keys` that are folders, and not names on a hub."""
    folders = {
        k: beside(config, str(keys[k])) for k in ("text_encoder", "image_encoder") if keys.get(k)
    }
    return {key: str(folder.resolve()) for key, folder in folders.items() if folder.is_dir()}


def merged(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `overrides`, table by table."""
    return base | {
        key: merged(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in overrides.items()
    }


def suggest(word: str, choices: list[str]) -> str:
    """Return a sentence that offers the choice nearest to `word`, or else lists them all."""
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=0.7)
    # A word that is part of one choice, or holds one, is near it too.
    nearest += [c for c in choices if min(len(c), len(word)) > 2 and (word in c or c in word)]
    nearest += [c for c in choices if abs(len(c) - len(word)) == 1 and (word in c or c in word)]
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def _as_input_error(root: type[BaseModel], error: ValidationError, where: str) -> InputError:
    problems = error.errors()
    # A misspelt key also makes the right one look missing, and is the better clue.
    first = min(problems, key=lambda problem: problem["type"] != "extra_forbidden")
    return InputError(f"{where}: {_explain(root, first, problems)}")


def _explain(
    root: type[BaseModel], problem: Mapping[str, Any], others: Sequence[Mapping[str, Any]]
) -> str:
    # Pydantic adds the name of a union's member to the path, which means nothing to a user.
    path = [str(p) for p in problem["loc"] if "[" not in str(p) and p not in ("str", "int", "bool")]
    key, value = ".".join(path), problem["input"]
    if problem["type"] == "extra_forbidden":
        beside = (o for o in others if o["loc"][:-1] == problem["loc"][:-1])
        missing = [str(other["loc"][-1]) for other in beside if other["type"] == "missing"]
        return f"unknown key {key!r:.80}. {_right_key(root, path, missing)}"
    if problem["type"] == "missing":
        return f"the key '{key}' is missing. Add it."
    if problem["type"] == "literal_error":
        choices = [
            c.strip(" '") for c in problem["ctx"]["expected"].replace(" or ", ",").split(",")
        ]
        return f"'{key}' cannot be {value!r}. {suggest(str(value), choices)}"
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    reason = _REASONS.get(problem["type"], reason)
    if not key or isinstance(value, Mapping):
        return f"{key}: {reason}." if key else f"{reason}."
    return f"'{key}' cannot be {value!r:.60}: {reason}."


def _right_key(root: type[BaseModel], path: list[str], missing: list[str]) -> str:
    """Return a sentence on what the unknown key at `path` was probably meant to be."""
    word, choices = path[-1], list(_owner(root, path).model_fields)
    if len(path) > 1 and word in root.model_fields:
        return "It belongs at the top, above any [table]."
    for name, field in root.model_fields.items():
        if len(path) == 1 and word in getattr(field.annotation, "model_fields", ()):
            return f"It belongs under [{name}], as {name}.{word}."
    if len(missing) == 1 and not difflib.get_close_matches(word, choices, cutoff=0.8):
        return f"Did you mean '{missing[0]}'?"
    return suggest(word, choices)


def _owner(model: type[BaseModel], path: list[str]) -> type[BaseModel]:
    """Return the settings class in which the last key of `path` was written."""
    for key in path[:-1]:
        if key in model.model_fields:
            model = next(_models_in(model.model_fields[key].annotation), model)
    return model


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
