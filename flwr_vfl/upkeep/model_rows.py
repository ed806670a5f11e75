"""Remove some people's rows from the folder of one finished model.

The tags go last, so a run that was killed finds the same rows again.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from flwr_vfl.clients.sequencing import FORGOTTEN
from flwr_vfl.data.options import LabelOptions
from flwr_vfl.errors import InputError
from flwr_vfl.evaluation.learnt_rows import training_ids
from flwr_vfl.monitoring.references import save_references
from flwr_vfl.prediction.drift import references_from_sample
from flwr_vfl.store import storage
from flwr_vfl.store.layout import SideStore
from flwr_vfl.store.row_tags import save_tags, tags_of
from flwr_vfl.upkeep.changes import Changes
from flwr_vfl.upkeep.id_files import Ids
from flwr_vfl.upkeep.stores import StoredModel


def positions_of(model: StoredModel, ids: Ids) -> Tensor | None:
    """Return the positions by which `model` knows `ids`, or None if it has no tags to tell."""
    if not model.files.tags.exists():
        return None
    stored = storage.load(model.files.tags, "row tags")[1]
    forms = ids.forms(normalize := normalizes(model))
    wanted = tags_of(forms, secret_of(model))
    for at in torch.isin(wanted, stored["tags"]).nonzero()[:, 0].tolist():
        ids.meet(forms[at], normalize)
    return stored["rows"][torch.isin(stored["tags"], wanted)].long()


def normalizes(model: StoredModel) -> bool:
    """Return the model's ``normalize_ids``."""
    return bool(model.settings.get("normalize_ids"))


def add_tags(model: StoredModel, label_files: Iterable[Path]) -> bool:
    """Give tags to a label holder's model that has none, if it was trained on such a file."""
    keys = {key: value for key, value in model.settings.items() if key in LabelOptions.model_fields}
    ids = training_ids(model.files, LabelOptions.parse(keys, str(model.folder)), label_files)
    if ids is not None:
        save_tags(model.files.tags, ids, secret_of(model))
    return ids is not None


def forget_rows(model: StoredModel, positions: Tensor | None, changes: Changes) -> None:
    """Remove the rows at `positions`, or all rows if it is unknown which they are."""
    files = model.files
    if model.at_party:
        _forget_party_rows(model, positions, changes)
    elif files.sample.exists() and not files.reference.exists():
        # Drift would be measured against the sample, which is about to change or go.
        with suppress(InputError):
            save_references(files.reference, references_from_sample(model.folder))
    # Every tensor in these has one entry a row, and ``rows`` has the positions.
    per_row = {files.sample: "embeddings", files.evaluation: "evaluation", files.tags: "row tags"}
    for path, kind in per_row.items():
        if positions is None:
            what = "all rows, as this model cannot tell whose they are. An audit of it needed them"
            changes.delete(path, model.store, what)
        elif len(positions) and path.exists():
            fields, tensors = storage.load(path, kind)
            if (gone := torch.isin(tensors["rows"].long(), positions)).any():
                storage.save(path, kind, fields, {k: v[~gone] for k, v in tensors.items()})
                changes.note(path, f"{int(gone.sum()):,} row(s)")


def _forget_party_rows(model: StoredModel, positions: Tensor | None, changes: Changes) -> None:
    """Take the positions out of a party's record of which rows of its file took part."""
    path = model.files.weights
    fields, tensors = storage.load(path, "party model")
    rows = tensors["rows"]
    gone = torch.isin(rows, rows if positions is None else positions.to(rows))
    if gone.any():
        changed = {"rows": rows[~gone], FORGOTTEN: torch.tensor(True)}
        # The newest model is the one whose weights were written last.
        with storage.same_status(path):
            storage.save(path, "party model", fields, tensors | changed)
        some = f"the record that {int(gone.sum()):,} row(s) took part"
        changes.note(path, "its whole list of rows that took part" if positions is None else some)


def secret_of(model: StoredModel) -> bytes:
    """Return the secret of the store that has `model`."""
    return bytes.fromhex(storage.load(SideStore(model.store).secret, "secret")[0]["secret"])
