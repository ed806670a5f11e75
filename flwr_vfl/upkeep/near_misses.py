"""Refuse ids to forget that a store holds under another spelling.

A store has keyed hashes of its ids and not the ids, so the likely spellings are tried.
"""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from flwr_vfl.data.ids import normalize_id, spelling_difference
from flwr_vfl.data.names import quote
from flwr_vfl.data.writing import unescape
from flwr_vfl.errors import InputError
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderStore
from flwr_vfl.store.row_tags import tags_of
from flwr_vfl.upkeep import model_rows
from flwr_vfl.upkeep.stores import StoredModel, Stores
from flwr_vfl.upkeep.texts import has_predictions

_LONGEST_PADDED = 20


def check_spellings(stores: Stores, ids: Sequence[str], file: Path) -> None:
    """Raise an `InputError` if any of `ids` would match but for its case or leading zeros."""
    models = stores.models()
    near: dict[str, str] = {}
    exact: set[str] = set()
    for model in models:
        if not model_rows.normalizes(model):
            # A damaged file is reported when its rows are to be removed.
            with suppress(InputError):
                _search_tags(model, ids, exact, near)
    normalizing = {m.name for m in models if model_rows.normalizes(m) and not m.at_party}
    paths = [p for side in stores.sides for p in HolderStore(side).predictions.glob("*/*.csv")]
    paths = [path for path in paths if path.parent.name not in normalizing]
    paths += [] if normalizing else [*filter(has_predictions, stores.root.glob("*.csv"))]
    given, by_form = set(ids), {normalize_id(text): text for text in ids}
    for stored in (text for path in paths for text in _first_cells(path)):
        if stored in given:
            exact.add(stored)
        elif text := by_form.get(normalize_id(stored)):
            near[text] = spelling_difference(text, stored)
    if missed := [text for text in ids if text in near and text not in exact]:
        raise InputError(
            f"{file}: {len(missed):,} id(s) would match but for their spelling, such as "
            f"{quote(missed[0])} but for {near[missed[0]]}. Nothing was removed. Write them as the "
            "data files do, or if they are other people, add --exact."
        )


def _search_tags(
    model: StoredModel, ids: Sequence[str], exact: set[str], near: dict[str, str]
) -> None:
    stored, secret = storage.load(model.files.tags, "row tags")[1], model_rows.secret_of(model)
    found = torch.isin(tags_of(ids, secret), stored["tags"]).tolist()
    exact.update(text for text, is_found in zip(ids, found, strict=True) if is_found)
    pairs = [(text, other) for text in ids if text not in exact for other in _spellings(text)]
    tags = tags_of((other for _, other in pairs), secret)
    # A model of an earlier format has no tags of its ids in lower case.
    for name in [name for name in ("folded", "tags") if name in stored]:
        for at in torch.isin(tags, stored[name]).nonzero()[:, 0].tolist():
            text, other = pairs[at]
            near[text] = "letter case" if text == other else spelling_difference(text, other)


def _spellings(text: str) -> set[str]:
    plain = normalize_id(text)
    spellings = {case for t in (text, plain) for case in (t, t.casefold(), t.upper(), t.title())}
    if not plain[:1].isdigit():
        return spellings
    widths = range(len(plain) + 1, _LONGEST_PADDED + 1)
    padded = {case.rjust(width, "0") for case in (plain, plain.upper()) for width in widths}
    return spellings | padded | {f"{plain}.0"}


def _first_cells(path: Path) -> Iterator[str]:
    with suppress(OSError, csv.Error), path.open(errors="replace", newline="") as file:
        next(rows := csv.reader(file), None)
        yield from (unescape(row[0]).strip() for row in rows if row)
