"""Delete a model, or what abandoned trainings and old matchings left."""

from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

from flwr_vfl.errors import InputError
from flwr_vfl.settings import suggest
from flwr_vfl.store import table_files
from flwr_vfl.store.layout import HolderStore, JobFolder, PartyStore, SideStore
from flwr_vfl.store.promotions import ID_DIGITS, load_promotions
from flwr_vfl.upkeep.changes import Changes
from flwr_vfl.upkeep.leftovers import clear_drafts, clear_matches, clear_side_drafts, clear_tables
from flwr_vfl.upkeep.stores import StoredModel, Stores

# A deployed party cannot tell a training that was given up from one that is between two messages.
_ABANDONED = timedelta(days=1)


def delete_model(stores: Stores, name: str) -> Changes:
    """Delete the model with this name, or with an id that starts so, from all of `stores`."""
    changes = Changes(stores.root)
    find_model(stores, name)  # Before the locks too, so that a mistake leaves no file behind.
    with stores.locked(), ExitStack() as locks:
        halves = find_model(stores, name)
        for user in stores.models() if halves[0].at_party else ():
            if halves[0].id in user.halves.values() and user.id != halves[0].id:
                raise InputError(f"The model {user.title} uses that half. Delete it first.")
        for model in halves:
            if not model.at_party:
                locks.enter_context(model.locked())
        with changes.attempt():
            if stores.simulation == stores.root and not halves[0].at_party:
                job = JobFolder(stores.root)
                for file in (job.report, job.audit, job.metrics, job.job):
                    changes.delete(file, stores.root, "it described the model")
            remove(halves, changes, f"the model {halves[0].title}")
            if [one.id for one in load_promotions(halves[0].store)[-1:]] == [halves[0].id]:
                why = "it was in use, so nothing is served until --promote or --roll-back."
                changes.keep(HolderStore(halves[0].store).promotions, why)
    if stores.simulation != stores.root:
        changes.kept.append("The other sides keep their halves of it, until they delete them too.")
        changes.kept += _still_used(halves[0], stores.models())
    return changes


def _still_used(deleted: StoredModel, models: Sequence[StoredModel]) -> list[str]:
    """Return a warning for each party whose half of a deleted model another model uses."""
    return [
        f"'{party}' must keep its half ({id_[:ID_DIGITS]}): the model {other.title} uses it."
        for other in models
        for party, id_ in other.halves.items()
        if deleted.halves.get(party) == id_
    ]


def clean(stores: Stores) -> Changes:
    """Delete the trainings that nobody is running, and the leftovers that no run needs."""
    changes = Changes(stores.root)
    with stores.locked():
        for model in (models := stores.models()):
            if not model.folder.exists():
                continue
            with ExitStack() as lock:
                try:
                    if not model.at_party:
                        lock.enter_context(model.locked())
                        # Its training may have ended since it was listed.
                        model = StoredModel.read(model.folder, at_party=False)
                except InputError:
                    changes.keep(model.folder, "its training is running.")
                    continue
                with changes.attempt():
                    clear_drafts(model.folder, changes)
                    if model.state == "unfinished" and may_be_running(model, stores):
                        why = "its training may go on. If not, use --delete, or wait for a day."
                        changes.keep(model.folder, why)
                    elif model.state == "unfinished":
                        remove(halves_of(model, models), changes, "an unfinished training")
        remaining = stores.models()
        ids = {id_ for model in remaining for id_ in (model.id, *model.halves.values())}
        for side in stores.sides:
            with changes.attempt():
                clear_matches(side, in_training(remaining), changes)
                clear_tables(side, changes, but=ids)
                table_files.prune(SideStore(side).tables)
                clear_side_drafts(side, changes)
    return changes


def may_be_running(model: StoredModel, stores: Stores) -> bool:
    """Tell whether an unfinished training may still be running, although its locks are held."""
    return model.at_party and not stores.simulation and datetime.now(UTC) - model.date < _ABANDONED


def in_training(models: Sequence[StoredModel]) -> set[str]:
    """Return the ids of the unfinished ones among `models`."""
    return {model.id for model in models if model.state == "unfinished"}


def halves_of(model: StoredModel, models: Sequence[StoredModel]) -> list[StoredModel]:
    """Return all that goes with `model`: if it is the label holder's, halves that no other uses."""
    if model.at_party:
        return [model]
    shared = {half for other in models if other is not model for half in other.halves.items()}
    own = (
        other
        for other in models
        if other.at_party and other.id in {model.id, *model.halves.values()}
    )
    return [model, *(half for half in own if not {(p, half.id) for p in half.parties} & shared)]


def remove(halves: Sequence[StoredModel], changes: Changes, what: str) -> None:
    """Delete a model's halves. The first goes last, so that after a kill its name still works."""
    for model in reversed(halves):
        if model.at_party:
            PartyStore(model.store).match(model.id).unlink(missing_ok=True)
        for place in model.places:
            changes.delete(place, model.store, what)


def find_model(stores: Stores, name: str) -> list[StoredModel]:
    """Return the halves of the model with this name or id, the label holder's first."""
    models = stores.models()
    # A whole id comes first, as a party's names are the label holder's choice.
    found = [model for model in models if name and model.id == name] or [
        model
        for model in models
        if name and (model.name == name or (len(name) >= ID_DIGITS and model.id.startswith(name)))
    ]
    found = [model for model in found if not model.at_party] or found
    if not found:
        known = list(dict.fromkeys(model.name or model.id[:ID_DIGITS] for model in models))
        hint = suggest(name, known) if known else "It has none at all."
        raise InputError(f"{stores.root} has no model {name!r:.80}. {hint}")
    if len(ids := {model.id for model in found if model.id}) > 1:
        raise InputError(
            f"{len(ids)} models in {stores.root} are called {name!r:.80}. Name one by its id: "
            f"{', '.join(sorted(ids))}."
        )
    return found if found[0].at_party else halves_of(found[0], models) if found[0].id else found
