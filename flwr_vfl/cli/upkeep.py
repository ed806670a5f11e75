"""``flwr-vfl models`` and ``forget``: the upkeep of either side's store."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from flwr_vfl.cli import options
from flwr_vfl.cli.console import print_table, printable
from flwr_vfl.errors import InputError

if TYPE_CHECKING:
    from flwr_vfl.upkeep.changes import Changes
    from flwr_vfl.upkeep.stores import Stores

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
    promote: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Serve the model with this name or id, or simulation's folder."
        ),
    ] = None,
    roll_back: Annotated[bool, Option("--roll-back", help="Undo the last promotion.")] = False,
) -> None:
    """List the models in a store, choose the one in use, or delete some. Times are UTC."""
    from rich.filesize import decimal

    from flwr_vfl.store.promotions import ID_DIGITS, load_promotions
    from flwr_vfl.upkeep import deleting
    from flwr_vfl.upkeep.stores import Stores

    stores = Stores.at(store)
    if promote is not None or roll_back:
        if (promote is not None) + roll_back + (delete is not None) + clean > 1:
            raise InputError("Give --promote or --roll-back with no other option.")
        print(printable(_change_model(stores, promote)))
        return
    if delete is not None:
        _print_changes(deleting.delete_model(stores, delete))
    if clean:
        _print_changes(deleting.clean(stores))
    if delete is not None or clean:
        return
    if not (found := stores.models()):
        print(printable(f"{stores.root} holds no model."))
        return
    in_force = [(side, last) for side in stores.sides for last in load_promotions(side)[-1:]]
    rows = [
        (
            *(model.name or "(unknown)", model.id[:ID_DIGITS], model.state),
            *(f"{model.date:%Y-%m-%d %H:%M}", "party" if model.at_party else "label holder"),
            *(", ".join(model.parties), decimal(model.size)),
        )
        for model in found
    ]
    print_table(("name", "id", "state", "date", "side", "parties", "size"), rows, left=6)
    for side, promotion in in_force:
        state = "" if promotion.is_stored(side) else ", and since deleted"
        print(printable(f"Promoted at {promotion.time}{state}: {promotion.title(side)}"))


def _change_model(stores: "Stores", name: str | None) -> str:
    """Promote the model `name`, or without one roll back, and return what to tell the user."""
    from flwr_vfl.upkeep import promoting

    store, follows = promoting.holder_store(stores), "A running endpoint follows within seconds."
    if name is not None:
        return f"Promoted {promoting.promote(stores, name).title(store)}. {follows}"
    undone, earlier = promoting.roll_back(stores)
    if earlier:
        return f"Rolled back from {undone.title(store)} to {earlier.title(store)}. {follows}"
    return (
        f"Rolled back from {undone.title(store)}. Nothing is promoted now, so a running endpoint "
        "goes back to the model that its own settings name."
    )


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
    exact: Annotated[
        bool, Option("--exact", help="Ids that differ in case or leading zeros are other people.")
    ] = False,
) -> None:
    """Remove these ids from all that a store keeps about single rows, and say what remains."""
    from flwr_vfl.upkeep import forgetting
    from flwr_vfl.upkeep.stores import Stores

    changes, given = forgetting.forget(Stores.at(store), ids, tuple(id_ or ()), labels, exact)
    print(f"Found {len(given.found):,} of the {len(given.given):,} id(s).")
    _print_changes(changes)


def _print_changes(changes: "Changes") -> None:
    if not changes.removed:
        print("Nothing was removed.")
    for title, lines in (("Removed:", changes.removed), ("Not removed:", changes.kept)):
        if lines:
            print(title, *(f"  {printable(line)}" for line in lines), sep="\n")
    if changes.failures:
        raise InputError(f"Not everything was done. {' '.join(changes.failures)}")
