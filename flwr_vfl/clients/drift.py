"""A party's check of its own columns for drift. The result goes to its log, and nowhere else."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from flwr_vfl.clients.store import Store
from flwr_vfl.errors import InputError
from flwr_vfl.monitoring.references import ColumnReference, load_references, save_references
from flwr_vfl.monitoring.stability import MIN_ROWS

_SOURCE = "columns"


def write_reference(path: Path, inputs: Tensor, names: Sequence[str]) -> None:
    """Store the distribution of a model's training `inputs`, given each feature's column."""
    if reference := ColumnReference.fit(inputs.numpy(), names):
        save_references(path, {_SOURCE: reference})


def log_drift(store: Store, model: str, inputs: Tensor) -> None:
    """Log the columns in which `inputs` differ from the training's, if there are any."""
    if len(inputs) < MIN_ROWS:
        return
    # Some models have no reference, such as those of images.
    with contextlib.suppress(InputError):
        reference = load_references(store.files.model(model).reference)[_SOURCE]
        assert isinstance(reference, ColumnReference)
        shifts = [s for s in reference.compare(reference.tally(inputs.numpy())) if s.is_drift]
        if shifts:
            columns = {shift.column: round(float(shift.psi), 3) for shift in shifts}
            store.log("drift", model=model, rows=len(inputs), psi=columns)
