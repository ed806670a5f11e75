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
    only: Annotated[
        str | None,
        Option(
            metavar="PART",
            help="performance, which takes seconds and attacks nothing, robustness or privacy.",
        ),
    ] = None,
    group: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Give scores by this column of the labels file. Repeatable."),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Which model, if the store has several.")
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="FILE", help="The party's file, if DIR is its store.")
    ] = None,
    device: options.Device = None,
) -> None:
    """Report on a model, attack a copy of it, and write audit.json and report.html."""
    from flwr_vfl.audit import report

    keys = options.given(only=only, group=tuple(group or ()), model=model, data=data, device=device)
    settings = report.AuditSettings.parse(keys, "the command line")
    page, conclusion, verdicts = report.audit(path.expanduser(), settings)
    for paragraph in conclusion:
        print(printable(paragraph), end="\n\n")
    for verdict in verdicts:
        print(f"{verdict.label + ':':9}{printable(verdict.text)}")
    print(f"The report is {page}")
