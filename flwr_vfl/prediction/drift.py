"""The label holder's check for drift: its references, and its warnings."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flwr_vfl.data.labels.splitting import TEST, VALIDATION
from flwr_vfl.data.names import listing
from flwr_vfl.errors import InputError
from flwr_vfl.log import logger
from flwr_vfl.model_settings import OWN_FEATURES
from flwr_vfl.monitoring.references import (
    ColumnReference,
    PartyReference,
    Reference,
    Shift,
    load_references,
)
from flwr_vfl.monitoring.stability import Array
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderModelFiles
from flwr_vfl.transport.rows import PartyRows

Tallies = dict[str, Array]

_ENOUGH_VALIDATION_ROWS = 1000


def references_from_sample(folder: Path, is_out_of_fold: bool = False) -> dict[str, Reference]:
    """Return each party's reference, from a model's stored embeddings without the test rows.

    Out-of-fold scores spread more than the folds' mean that new rows get, which would hide a shift.
    The validation rows then serve alone, if there are enough.
    """
    sample = Embedded.load_sample(folder, torch.device("cpu"))
    sample = sample[sample.split != TEST]
    metrics = storage.load_json(HolderModelFiles(folder).metrics, "metrics")
    targets = sample.targets
    targets = targets if targets.is_floating_point() else torch.nn.functional.one_hot(targets)
    # The sample has no row that nobody held.
    asked = round(len(sample) * (1 + metrics["rows_held_by_nobody"] / metrics["rows"]))
    references: dict[str, Reference] = {}
    for (party, block), held in zip(sample.blocks.items(), sample.mask.T, strict=True):
        if party != OWN_FEATURES and (count := int(held.sum())):
            parts = block, targets.double(), (is_validation := sample.split == VALIDATION)
            if is_out_of_fold and (held & is_validation).sum() >= _ENOUGH_VALIDATION_ROWS:
                held = held & is_validation
            embeddings, values, held_out = (part[held].numpy() for part in parts)
            presence = count, asked - count
            references[party] = PartyReference.fit(embeddings, values, held_out, presence)
    return references


class DriftMonitor:
    """Compares the rows that are scored with those of the model in `folder`.

    A model without stored references gets them from its sample, without the own columns.
    """

    def __init__(self, folder: Path) -> None:
        self._references: dict[str, Reference] = {}
        files = HolderModelFiles(folder)
        try:
            if files.reference.exists():
                self._references = load_references(files.reference)
            elif files.sample.exists():
                self._references = references_from_sample(folder)
        except InputError as error:
            logger.warning("The rows to score are not compared with the training's: %s", error)

    @property
    def sources(self) -> list[str]:
        """The parties that have a reference, and `OWN_FEATURES` if the own columns have one."""
        return list(self._references)

    def tally(
        self, rows: Mapping[str, PartyRows], absent: Iterable[str], inputs: Tensor | None
    ) -> Tallies:
        """Sum up the answers of the parties that are not `absent`, and the own features."""
        tallies, answered = {}, rows.keys() - absent
        for source, reference in self._references.items():
            if isinstance(reference, ColumnReference):
                if inputs is not None:
                    tallies[source] = reference.tally(inputs.cpu().numpy())
            elif source in answered:
                tallies[source] = reference.tally(rows[source].embeddings, rows[source].held)
        return tallies

    def compare(self, source: str, tally: Array) -> list[Shift]:
        """Return the shifts of one source, as far as its `tally` has enough rows."""
        return self._references[source].compare(tally)

    def warnings(self, tallies: Tallies, suspects: Iterable[str] = ()) -> list[str]:
        """Return a warning for each drift. `suspects` is that column of the predictions."""
        notes = []
        for source, tally in tallies.items():
            shifts = [shift for shift in self.compare(source, tally) if shift.is_drift]
            if shifts and source == OWN_FEATURES:
                notes.append(
                    f"There is drift in the label holder's own "
                    f"{listing([shift.column for shift in shifts])} ({_figure(shifts[0])}). Check "
                    "how the rows were exported, or train again."
                )
                continue
            for shift in shifts:
                if shift.kind == "missing":
                    notes.append(self._about_missing(source, shift, tally))
                else:
                    notes.append(_about_scores(source, shift, suspects))
        return notes

    def _about_missing(self, party: str, shift: Shift, tally: Array) -> str:
        reference = self._references[party]
        assert isinstance(reference, PartyReference)
        now, then = 1 - tally[1] / tally[0], reference.presence[1] / reference.presence.sum()
        return (
            f"There is drift in the rows that '{party}' lacks: {now:.1%}, against {then:.1%} in "
            f"training ({_figure(shift)}). Check that its file is current, and how it writes ids."
        )


def _about_scores(party: str, shift: Shift, suspects: Iterable[str]) -> str:
    suspected = np.sum([party in cell.split("|") for cell in suspects])
    also = f" The defence also suspects it on {suspected:,} rows." if suspected else ""
    return (
        f"There is drift in the scores of '{party}' ({_figure(shift)}). That alone is no sign of "
        f"lying: ask it whether its data has changed, which its own log shows by column.{also}"
    )


def _figure(shift: Shift) -> str:
    return f"PSI {shift.psi:.2f} over {shift.rows:,} rows"
