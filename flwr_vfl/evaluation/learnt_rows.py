"""Which rows a stored model learnt from: all that its training read, but its test rows."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flwr_vfl.data.labels.reading import Labels, read_labels
from flwr_vfl.data.labels.splitting import TEST
from flwr_vfl.data.options import LabelOptions
from flwr_vfl.errors import InputError
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderModelFiles, HolderStore
from flwr_vfl.store.row_tags import tags_of


def learnt_rows(
    store: Path, name: str, options: LabelOptions, labels: Labels, candidates: Iterable[object]
) -> NDArray[np.bool_]:
    """Return which rows of `labels` trained or tuned the model `name`, or share a group with one.

    Parameters
    ----------
    options : LabelOptions
        The model's own.
    candidates : iterable
        Labels that the model may have been trained on. Only one without row tags needs them.
    """
    files = HolderStore(store).model(name)
    secret = bytes.fromhex(storage.load(HolderStore(store).secret, "secret")[0]["secret"])
    if files.tags.exists():
        stored = storage.load(files.tags, "row tags")[1]
        tags, positions = stored["tags"], stored["rows"].long()
    elif (ids := training_ids(files, options, candidates)) is not None:
        tags, positions = tags_of(ids, secret), torch.arange(len(ids))
    else:
        raise InputError(
            f"{files.folder} has no row tags, so only the labels file that it was trained on can "
            "tell which rows it learnt from. Restore that file where it was, or train again."
        )
    seen = tags[~torch.isin(positions, _test_positions(files))]
    learnt = torch.isin(tags_of(labels.ids, secret), seen).numpy()
    if labels.groups is None:
        return learnt
    groups = set(labels.groups[learnt])
    return np.array([group in groups for group in labels.groups], bool)


def training_ids(
    files: HolderModelFiles, options: LabelOptions, candidates: Iterable[object]
) -> NDArray[np.object_] | None:
    """Return the sorted ids of the first of `candidates` that a model was trained on, if any.

    Labels are taken if they have as many rows, and the same label for every row of the sample.
    """
    if not files.sample.exists():
        return None
    sample = storage.load(files.sample, "embeddings")[1]
    metrics = storage.load_json(files.metrics, "metrics")
    for source in candidates:
        with suppress(InputError):
            labels = read_labels(source, options)
            if len(labels) != metrics["rows"] + metrics["rows_held_by_nobody"]:
                continue
            read, stored = torch.tensor(labels.values)[sample["rows"]], sample["targets"]
            if read.shape == stored.shape and _standard(read).allclose(_standard(stored), 0, 1e-3):
                return labels.ids
    return None


def _test_positions(files: HolderModelFiles) -> Tensor:
    """Return the positions of the test rows that the store knows. Format 1 kept only a sample."""
    # Without test rows, the evaluation has the validation rows.
    if files.evaluation.exists() and storage.load_json(files.metrics, "metrics")["split"]["test"]:
        return storage.load(files.evaluation, "evaluation")[1]["rows"].long()
    sample = storage.load(files.sample, "embeddings")[1]
    return sample["rows"][sample["split"] == TEST].long()


def _standard(values: Tensor) -> Tensor:
    values = values.double() - values.double().mean(0)
    return values / values.std(0).clamp_min(1e-12)
