"""``flwr-vfl explain``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flwr_vfl.cli.console import print_table


def explain(
    party: Annotated[Path, Argument(metavar="PARTY.toml|STORE", help="The party, or its store.")],
    id_: Annotated[list[str], Option("--id", metavar="ID", help="A row's id. Repeat it for more.")],
    data: Annotated[Path | None, Option(metavar="FILE", help="The party's rows.")] = None,
    model: Annotated[str | None, Option(metavar="ID", help="Default: the newest.")] = None,
) -> None:
    """Show a party what each of its own columns added to its score of a row."""
    from flwr_vfl.clients.explaining import explain_own_rows

    rows = explain_own_rows(party, id_, data, model)
    cells = [(key, column, f"{part:+.3f}") for key in rows for column, part in rows[key].items()]
    print_table(("id", "column", "contribution"), cells, left=2)
