"""Read labelled rows in the terms of a model that exists: its task, and its order of classes."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from flwr_vfl.data.labels.reading import Labels, read_labels
from flwr_vfl.data.labels.target import Target
from flwr_vfl.data.labels.targets import class_keys
from flwr_vfl.data.names import listing, quote
from flwr_vfl.errors import InputError
from flwr_vfl.prediction.model import ServerModel


def read_for(model: ServerModel, source: object) -> Labels:
    """Return the labels in `source`. It needs no column that only the training used."""
    target, settings = Target.from_state(model.manifest.target), model.settings
    changes = {
        "task": "multiclass" if target.classes else "regression",
        "positive": None,
        "merge_labels": {},
        "split_column": None,
        "columns": {name: kind for name, kind in settings.columns.items() if kind != "ignore"},
    }
    labels = read_labels(source, settings.model_copy(update=changes))
    if not target.classes:
        return labels
    found = labels.target.classes
    words = [*target.classes, *found, *settings.merge_labels, *settings.merge_labels.values()]
    key = dict(zip(words, class_keys(pa.array(words, pa.string())), strict=True))
    merged = {key[label]: key[into] for label, into in settings.merge_labels.items()}
    known = {key[name]: index for index, name in enumerate(target.classes)}
    indices = [known.get(merged.get(key[name], key[name]), -1) for name in found]
    if -1 in indices:
        raise InputError(
            f"{labels.name}: the model knows no class {quote(found[indices.index(-1)])}, only "
            f"{listing(list(target.classes))}. Correct those rows, or empty their labels."
        )
    return replace(labels, target=target, values=np.array(indices, np.int64)[labels.values])
