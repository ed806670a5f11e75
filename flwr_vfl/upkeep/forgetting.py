"""Remove some ids from all that stores keep about single rows, and say what remains."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from flwr_vfl.errors import InputError
from flwr_vfl.schedules.versions import FileVersions
from flwr_vfl.store import storage
from flwr_vfl.store.erasures import mark_erasure
from flwr_vfl.store.layout import (
    HolderModelFiles,
    HolderStore,
    JobFolder,
    PartyModelFiles,
    PartyStore,
    SideStore,
    encoder_cache,
    entry_names,
)
from flwr_vfl.upkeep import model_rows
from flwr_vfl.upkeep.changes import Changes
from flwr_vfl.upkeep.deleting import halves_of, in_training, may_be_running, remove
from flwr_vfl.upkeep.id_files import Ids, read_ids
from flwr_vfl.upkeep.leftovers import (
    clear_drafts,
    clear_matches,
    clear_side_drafts,
    clear_tables,
)
from flwr_vfl.upkeep.near_misses import check_spellings
from flwr_vfl.upkeep.stores import StoredModel, Stores
from flwr_vfl.upkeep.texts import blank_quotations, drop_lines, has_predictions

_ALWAYS_KEPT = (
    "The trained weights, which these rows helped to shape. They include statistics such as a "
    "column's extremes, and a kernel's landmarks, which are projections of some rows without "
    "their ids. Only deleting the model and training without these rows removes that.",
    "The data files. Take the rows out of them, or the next run reads them again.",
    "Backups, predictions that were written elsewhere, and Flower's own logs and messages.",
)


def forget(
    stores: Stores,
    file: Path,
    id_columns: str | tuple[str, ...] | None = None,
    labels: Path | None = None,
    exact: bool = False,
) -> tuple[Changes, Ids]:
    """Remove the ids in `file` from `stores`. After a kill, running it again completes it.

    Parameters
    ----------
    id_columns : optional
        Those of `file`, if it is a table and they are not a model's.
    labels : Path, optional
        The file that a model of stored format 1 was trained on, to tell which of its rows to keep.
    exact : bool
        Whether an id that is stored in another case or with other leading zeros is someone else's.

    Raises
    ------
    InputError
        Before anything is removed, if a file cannot be used, an id is misspelt, or a label holder
        is training.
    """
    stored = [model.settings.get("id", "id") for model in stores.models()]
    columns = [tuple(name) if isinstance(name, list) else name for name in (*stored, "id")]
    ids = Ids(read_ids(file, [id_columns] if id_columns else list(dict.fromkeys(columns))))
    changes = Changes(stores.root)
    with stores.locked(), ExitStack() as locks:
        held = {model.folder: model for model in stores.models() if not model.at_party}
        for model in held.values():
            locks.enter_context(model.locked())
        # Read again, since a training may have ended before its lock was free.
        models = [model for model in stores.models() if model.at_party or model.folder in held]
        _tag_old_models(stores, models, labels)
        if not exact:
            check_spellings(stores, ids.given, file)
        for model in models:
            with changes.attempt():
                if model.folder.exists():
                    _forget_in_model(model, models, stores, ids, changes)
        unfinished = in_training([model for model in models if model.folder.exists()])
        for side in stores.sides:
            with changes.attempt():
                _forget_in_caches(side, unfinished, changes)
        if any(m.settings.get(k) for m in models for k in ("text_encoder", "image_encoder")):
            with changes.attempt():
                cache = encoder_cache()
                changes.delete(cache, cache.parent, "pretrained encoders' outputs, for every row")
        if stores.simulation == stores.root:
            with changes.attempt():
                clear_drafts(stores.root, changes)
        for folder in dict.fromkeys([*stores.sides, stores.root]):
            _forget_in_texts(folder, models, ids, changes)
            _list_other_files(folder, stores, file, changes)
    changes.kept += _ALWAYS_KEPT
    if stores.simulation != stores.root:
        changes.kept.append("What the other sides hold. Each must forget these ids in its store.")
    return changes, ids


def _tag_old_models(stores: Stores, models: Sequence[StoredModel], labels: Path | None) -> None:
    files = [labels] if labels else []
    if stores.simulation:
        with suppress(InputError, KeyError, TypeError):
            files.append(Path(storage.load_json(JobFolder(stores.simulation).job, "job")["labels"]))
    tagged = []
    for model in models:
        has = [model.files.sample.exists(), model.files.tags.exists()]
        if model.state == "finished" and has == [True, False]:
            tagged.append(False)
            with suppress(InputError):
                tagged[-1] = model_rows.add_tags(model, files)
    if labels and tagged and not any(tagged):
        raise InputError(
            f"No model in {stores.root} was trained on {labels} as it is now, so nothing was "
            "changed. Give the file as it was, or leave --labels out to delete all stored rows."
        )


def _forget_in_model(
    model: StoredModel, models: Sequence[StoredModel], stores: Stores, ids: Ids, changes: Changes
) -> None:
    folder = model.folder
    clear_drafts(folder, changes)
    if (suspects := model.files.suspects).exists():
        _drop_lines(suspects, ids, model_rows.normalizes(model), changes)
    if model.state == "damaged":
        raise InputError(
            f"The model in {folder} is damaged or from a later release, so its rows remain. "
            f"Restore it, or delete it with: flwr-vfl models STORE --delete {folder.name}"
        )
    positions = model_rows.positions_of(model, ids)
    if model.state == "finished":
        if model.at_party:
            # A kill between the last two steps of a training leaves these.
            changes.delete(
                PartyModelFiles(folder).rows, model.store, "the rows that the training read"
            )
            FileVersions(PartyModelFiles(folder)).keep_only(())
        model_rows.forget_rows(model, positions, changes)
    elif positions is None or len(positions):
        if not may_be_running(model, stores):
            what = "an unfinished training, which cannot go on without these rows"
            remove(halves_of(model, models), changes, what)
            return
        # The training then reads its rows from the party's file.
        changes.delete(PartyModelFiles(folder).rows, model.store, "the rows that the training read")
        changes.keep(
            folder,
            "a training that may be running still refers to these rows, without their ids or "
            "values. Run this again once it has ended, or delete it with flwr-vfl models.",
        )


def _forget_in_caches(side: Path, unfinished: set[str], changes: Changes) -> None:
    clear_side_drafts(side, changes)
    clear_matches(side, unfinished, changes)
    clear_tables(side, changes)
    mark_erasure(side)
    # A digest of a query for one id gives that id away. The totals stay, as they enforce limits.
    with storage.locked(SideStore(side).counts_lock):
        for path in PartyStore(side).query_counts():
            fields = storage.load(path, "queries")[0]
            if fields["asked"].keys() - {"earlier"}:
                total = {"earlier": sum(fields["asked"].values())}
                with storage.same_status(path):
                    storage.save(path, "queries", fields | {"asked": total})
                changes.note(path, "the digests of the latest queries")


def _forget_in_texts(
    folder: Path, models: Sequence[StoredModel], ids: Ids, changes: Changes
) -> None:
    """Clean the predictions, reports and log of a store or of a simulation's own folder."""
    normalizing = {m.name for m in models if model_rows.normalizes(m) and not m.at_party}
    store = HolderStore(folder)
    if store.predictions.is_dir():
        with changes.attempt(), storage.locked(store.predictions_lock):
            for own in sorted(store.predictions.glob("*/")):
                clear_drafts(own, changes)
            for path in sorted(store.predictions.glob("*/*.csv")):
                _drop_lines(path, ids, path.parent.name in normalizing, changes)
    for path in filter(has_predictions, sorted(folder.glob("*.csv"))):
        _drop_lines(path, ids, bool(normalizing), changes)
    with changes.attempt():
        if _may_show_rows(folder):
            what = "an audit's page, which can show rows of the data"
            changes.delete(store.report, folder, what)
    reports = [JobFolder(folder).metrics, store.audit, store.report]
    reports += [HolderModelFiles(model).metrics for model in store.model_folders()]
    for path in filter(Path.is_file, (*reports, PartyStore(folder).log)):
        with changes.attempt():
            if count := blank_quotations(path, ids, every_line=path.suffix == ".log"):
                changes.note(path, f"{count:,} quoted id(s)")


def _drop_lines(path: Path, ids: Ids, normalize: bool, changes: Changes) -> None:
    with changes.attempt():
        if count := drop_lines(path, partial(ids.meet, normalize=normalize)):
            changes.note(path, f"{count:,} row(s)")


def _may_show_rows(folder: Path) -> bool:
    """Tell whether an audit's page says so, or is for its owner alone as such pages are."""
    page = SideStore(folder).report
    return page.is_file() and (
        not page.stat().st_mode & 0o077 or b"private rows" in page.read_bytes()
    )


def _list_other_files(folder: Path, stores: Stores, ids_file: Path, changes: Changes) -> None:
    own = entry_names(HolderStore, PartyStore, *[JobFolder] * (folder == stores.simulation))
    for path in sorted(folder.glob("[!.]*")):
        if path.resolve() == ids_file.resolve():
            changes.keep(path, "the list of these ids itself.")
        elif path.name not in own and not (path.suffix == ".csv" and has_predictions(path)):
            changes.keep(path, "it is no part of a store, and was not searched.")
