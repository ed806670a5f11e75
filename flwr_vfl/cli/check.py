"""``flwr-vfl check``."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from flwr_vfl.cli import options
from flwr_vfl.cli.console import print_notes, print_table, printable
from flwr_vfl.settings import merged

_COLUMNS_SHOWN = 200


def check(
    file: Annotated[
        Path | None,
        Argument(metavar="[FILE]", help="One party's data file, its party.toml, or a JOB.toml."),
    ] = None,
    labels: options.Labels = None,
    target: options.Target = None,
    id_: options.Id = None,
    party: options.Parties = None,
    normalize_ids: options.NormalizeIds = False,
    set_: options.Set = None,
) -> None:
    """Say what would be read from one party's file, or from a whole job, without training."""
    from flwr_vfl.jobs import checking

    files = options.party_files(party)
    keys = options.given(set_, labels=labels, target=target, id=id_, normalize_ids=normalize_ids)
    if file is not None and file.suffix.lower() != ".toml":
        findings = checking.check_files([file], keys)
    elif file is not None and checking.is_party_file(file):
        findings = checking.check_party_file(file)
    elif file is None and files and labels is None:
        findings = checking.check_files(files.values(), keys)
    else:
        parties = (
            {"parties": {name: {"data": path} for name, path in files.items()}} if files else {}
        )
        job = options.job_from(file, merged(parties, keys) | {"out": "."})
        findings = checking.check_job(job)
    for finding in findings:
        print(printable(finding.headline))
        if finding.columns:
            print_table(("column", "read as", "note"), finding.columns[:_COLUMNS_SHOWN], left=3)
        if len(finding.columns) > _COLUMNS_SHOWN:
            print(f"... and {len(finding.columns) - _COLUMNS_SHOWN:,} more columns")
        print_notes(finding.notes)
        print()
