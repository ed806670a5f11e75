"""``flwr-vfl audit``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flwr_vfl.cli import options
from flwr_vfl.cli.console import printable


def audit(
    path: Annotated[
        Path,
        Argument(
            metavar="DIR",
            help="The folder that train wrote, one side's store, or a party's party.toml.",
        ),
    ],
    only: Annotated[str | None, Option(metavar="robustness|privacy", help="Run one half.")] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Which model, if the store has several.")
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="FILE", help="The party's file, if DIR is its store.")
    ] = None,
    device: options.Device = None,
) -> None:
    """Attack a copy of a model, and write audit.json and report.html."""
    from flwr_vfl.audit import report

    keys = options.given(only=only, model=model, data=data, device=device)
    settings = report.AuditSettings.parse(keys, "the command line")
    page, verdicts = report.audit(path.expanduser(), settings)
    for verdict in verdicts:
        print(f"{verdict.label + ':':9}{printable(verdict.text)}")
    print(f"The report is {page}")
