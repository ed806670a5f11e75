"""``flwr-vfl check``."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from flwr_vfl.cli import options
from flwr_vfl.cli.console import print_notes, print_table, printable
from flwr_vfl.errors import InputError
from flwr_vfl.settings import merged

if TYPE_CHECKING:
    from flwr_vfl.checking import Finding

_COLUMNS_SHOWN = 200


def check(
    file: Annotated[
        Path | None,
        Argument(metavar="[FILE]", help="One side's data file or config, or a JOB.toml."),
    ] = None,
    labels: options.Labels = None,
    target: options.Target = None,
    id_: options.Id = None,
    party: options.Parties = None,
    normalize_ids: options.NormalizeIds = False,
    set_: options.Set = None,
) -> None:
    """Say what would be read from one side's file, or from a whole job, without training."""
    keys = options.given(set_, target=target, id=id_, normalize_ids=normalize_ids)
    if file is not None and file.suffix.lower() != ".toml":
        if target and labels is None:
            file, labels = None, file
        else:
            file, party = None, [str(file), *(party or [])]
    for finding in _findings(file, labels, options.party_files(party), keys):
        print(printable(finding.headline))
        if finding.columns:
            print_table(("column", "read as", "note"), finding.columns[:_COLUMNS_SHOWN], left=3)
        if len(finding.columns) > _COLUMNS_SHOWN:
            print(f"... and {len(finding.columns) - _COLUMNS_SHOWN:,} more columns")
        print_notes(finding.notes)
        print()


def _findings(
    config: Path | None, labels: Path | None, files: dict[str, Path], keys: dict[str, Any]
) -> "Iterator[Finding]":
    if not (config or labels or files):
        raise InputError("Give a data file, a job file, or --labels, --target and --party.")
    from flwr_vfl import checking

    if config and checking.is_deployed(config):
        if labels or files or keys:
            raise InputError(f"A deployment reads {config} alone. Write the other settings in it.")
        return checking.check_deployed(config)
    if not config and not labels:
        return checking.check_files(files.values(), keys)
    if not config and labels and not files:
        return checking.check_labels(labels, keys)
    flags = options.given(labels=labels, parties={n: {"data": f} for n, f in files.items()})
    return checking.check_job(options.job_from(config, merged(flags, keys) | {"out": "."}))
