"""``flwr-vfl models`` and ``forget``: the upkeep of either side's store."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from flwr_vfl.cli import options
from flwr_vfl.cli.console import print_notes, print_table, printable
from flwr_vfl.errors import InputError

if TYPE_CHECKING:
    from flwr_vfl.upkeep.changes import Changes

Store = Annotated[
    Path, Argument(metavar="STORE", help="A side's store or TOML file, or a simulation's folder.")
]


def models(
    store: Store,
    delete: Annotated[
        str | None, Option(metavar="NAME", help="Delete the model with this name or id.")
    ] = None,
    clean: Annotated[
        bool, Option("--clean", help="Delete what abandoned trainings and old matchings left.")
    ] = False,
) -> None:
    """List the models in a store, delete one, or clear leftovers. Times are UTC."""
    from rich.filesize import decimal

    from flwr_vfl.upkeep import deleting
    from flwr_vfl.upkeep.stores import Stores

    stores = Stores.at(store)
    if delete is not None:
        _print_changes(deleting.delete_model(stores, delete))
    if clean:
        _print_changes(deleting.clean(stores))
    if delete is not None or clean:
        return
    if not (found := stores.models()):
        print(printable(f"{stores.root} holds no model."))
        return
    rows = [
        (
            *(model.name or "(unknown)", model.id[: deleting.ID_DIGITS], model.state),
            *(f"{model.date:%Y-%m-%d %H:%M}", "party" if model.at_party else "label holder"),
            *(", ".join(model.parties), decimal(model.size)),
        )
        for model in found
    ]
    print_table(("name", "id", "state", "date", "side", "parties", "size"), rows, left=6)


def forget(
    store: Store,
    ids: Annotated[
        Path, Option(metavar="FILE", help="The ids: one a line, or a table with an id column.")
    ],
    id_: options.Id = None,
    labels: Annotated[
        Path | None,
        Option(metavar="FILE", help="For a model without row tags, the labels it trained on."),
    ] = None,
) -> None:
    """Remove these ids from all that a store keeps about single rows, and say what remains."""
    from flwr_vfl.upkeep import forgetting
    from flwr_vfl.upkeep.stores import Stores

    changes, given = forgetting.forget(Stores.at(store), ids, tuple(id_ or ()), labels)
    print(f"Found {len(given.found):,} of the {len(given.given):,} id(s).")
    if len(given.found) < len(given.given):
        print_notes(["Ids are compared as in training, so leading zeros and case can matter."])
    _print_changes(changes)


def _print_changes(changes: "Changes") -> None:
    if not changes.removed:
        print("Nothing was removed.")
    for title, lines in (("Removed:", changes.removed), ("Not removed:", changes.kept)):
        if lines:
            print(title, *(f"  {printable(line)}" for line in lines), sep="\n")
    if changes.failures:
        raise InputError(f"Not everything was done. {' '.join(changes.failures)}")
