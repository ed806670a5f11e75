"""Options that several commands share, and how they become a job's keys."""

import csv
import inspect
import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from flwr_vfl.errors import InputError
from flwr_vfl.settings import merged

if TYPE_CHECKING:
    from flwr_vfl.simulation.job import Job

JobFile = Annotated[
    Path | None, Argument(metavar="[JOB.toml]", help="A job file. Flags override it.")
]
Folder = Annotated[Path, Argument(metavar="DIR", help="The folder that train wrote.")]
Labels = Annotated[
    Path | None, Option(metavar="FILE", help="The ids, the target, any own features.")
]
Target = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="What to predict. Repeat it for several values."),
]
Id = Annotated[
    list[str] | None,
    Option(
        "--id",
        metavar="COLUMN",
        help="The id column (default: id). Repeat it for a key of several.",
    ),
]
Parties = Annotated[
    list[str] | None,
    Option(
        metavar="[NAME=]FILE", help="A party's file, once per party. NAME defaults to its stem."
    ),
]
NormalizeIds = Annotated[
    bool,
    Option("--normalize-ids", help="Ignore leading zeros, case, padding and a trailing .0 in ids."),
]
Device = Annotated[str | None, Option(metavar="auto|cpu|cuda", help="Where to compute.")]
Threshold = Annotated[float | None, Option(help="The probability above which a row is positive.")]
Scorecard = Annotated[
    bool,
    Option("--scorecard", help="For tables: trees, one gradient, few bits, points that add up."),
]
MaxInfluence = Annotated[
    float | None, Option(help="The most points that an untrusted party may add or take away.")
]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any other setting, such as parties.bank.id=uid."),
]


def with_flags_of(
    parser: Callable[..., object],
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that gives a command all the flags of `parser`.

    The command's first argument is what `parser` makes of them. Its others are further flags, or
    replace the parser's of the same name.
    """
    shared = inspect.signature(parser).parameters

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = dict(list(inspect.signature(command).parameters.items())[1:])

        def call(**flags: Any) -> None:
            command(parser(**{n: flags[n] for n in shared}), **{n: flags[n] for n in own})

        # Typer reads a command's name, help and flags from these.
        flags = [flag.replace(kind=flag.KEYWORD_ONLY) for flag in {**shared, **own}.values()]
        call.__name__, call.__doc__ = command.__name__, command.__doc__
        call.__annotations__ = {flag.name: flag.annotation for flag in flags}
        vars(call)["__signature__"] = inspect.Signature(flags)
        return call

    return decorate


def party_files(arguments: list[str] | None) -> dict[str, Path]:
    """Return the files of ``--party [NAME=]FILE`` by name."""
    files: dict[str, Path] = {}
    for argument in arguments or []:
        name, equals, file = argument.partition("=")
        if not equals or os.path.exists(argument):  # noqa: PTH110  # It takes any name.
            name, file = Path(argument.removesuffix(".gz")).stem, argument
        if name in files:
            raise InputError(
                f"{files[name]} and {file} would both be the party '{name}'. Name each, as in "
                "--party NAME=FILE."
            )
        files[name] = Path(file).expanduser() if file.startswith("~/") else Path(file)
    return files


def given(assignments: list[str] | None = None, **flags: Any) -> dict[str, Any]:
    """Return the flags that were given, and the ``--set`` assignments, as nested keys."""
    keys = {
        key: value[0] if isinstance(value, list) and len(value) == 1 else value
        for key, value in flags.items()
        if value is not None and value is not False and value not in ([], {})
    }
    for assignment in assignments or []:
        path, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment} has no value. Write it as KEY=VALUE.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        # As in TOML, quotes keep a dot inside a name.
        *tables, last = next(csv.reader([path], delimiter=".")) or [""]
        nested = {last: value}
        for table in reversed(tables):
            nested = {table: nested}
        keys = merged(keys, nested)
    return keys


def job_from(file: Path | None, keys: dict[str, Any]) -> "Job":
    """Return the job that a file and flags describe."""
    if file is None:
        flags = {"labels": "--labels", "target": "--target", "parties": "--party", "out": "--out"}
        if missing := [flag for key, flag in flags.items() if key not in keys]:
            raise InputError(f"Give {' and '.join(missing)}, or a job file.")
    elif file.suffix.lower() != ".toml":
        raise InputError(f"{file} is not a JOB.toml. If it is a party's, write --party before it.")
    from flwr_vfl.simulation.job import Job

    return Job.parse(keys, "the command line") if file is None else Job.load(file, **keys)
