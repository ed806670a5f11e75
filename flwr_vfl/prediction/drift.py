"""The label holder's check for drift: its references, and its warnings."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from flwr_vfl.data.labels.splitting import TEST, TRAIN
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
from flwr_vfl.monitoring.stability import Array, as_rows
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderModelFiles
from flwr_vfl.transport.rows import PartyRows

Tallies = dict[str, Array]

# Weights may undo a sampling, or say which rows matter. New rows then resemble the weighted rows,
# or the plain ones. So a source has a second reference, with the same bins, under this suffix.
_WEIGHTED = "|weighted"
_FEWEST_HELD_OUT = 50


def references_from_sample(folder: Path, is_out_of_fold: bool = False) -> dict[str, Reference]:
    """Return each party's references, from a model's stored embeddings.

    Out-of-fold scores are not distributed as the folds' mean that new rows get. The held-out rows
    then serve alone. No test row's label is used.
    """
    sample = Embedded.load_sample(folder, torch.device("cpu"))
    sample = sample if is_out_of_fold else sample[sample.split != TEST]
    metrics = storage.load_json(HolderModelFiles(folder).metrics, "metrics")
    targets, is_held_out = sample.targets, sample.split != TRAIN
    targets = (targets if targets.is_floating_point() else nn.functional.one_hot(targets)).double()
    targets[sample.split == TEST] = targets[sample.split != TEST].mean(0)
    # The sample has no row that nobody held.
    asked = 1 + metrics["rows_held_by_nobody"] / metrics["rows"]
    variants = (
        {"": None} if sample.weights is None else {"": None, _WEIGHTED: sample.weights.numpy()}
    )
    references: dict[str, Reference] = {}
    for (party, block), held in zip(sample.blocks.items(), sample.mask.T, strict=True):
        is_enough = is_out_of_fold and (held & is_held_out).sum() >= _FEWEST_HELD_OUT
        rows = (held & is_held_out if is_enough else held).numpy()
        parts = block.numpy()[rows], targets.numpy()[rows], is_held_out.numpy()[rows]
        for suffix, weights in variants.items() if party != OWN_FEATURES and rows.any() else ():
            sizes = as_rows(np.ones(len(sample)) if weights is None else weights)
            count = round(sizes[held.numpy()].sum())
            presence = count, round(sizes.sum() * asked) - count
            own = None if weights is None else weights[rows]
            references[party + suffix] = PartyReference.fit(*parts, presence, own)
    return references


def own_references(
    inputs: Array, names: Sequence[str], weights: Array | None
) -> dict[str, Reference]:
    """Return the references of the label holder's own features, given its training rows."""
    variants = {"": None} if weights is None else {"": None, _WEIGHTED: weights}
    fitted = {suffix: ColumnReference.fit(inputs, names, own) for suffix, own in variants.items()}
    return {OWN_FEATURES + suffix: own for suffix, own in fitted.items() if own}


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
        second = [name for name in self._references if name.endswith(_WEIGHTED)]
        self._weighted = {n.removesuffix(_WEIGHTED): self._references.pop(n) for n in second}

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
        shifts = self._references[source].compare(tally)
        if source not in self._weighted:
            return shifts
        others = {(s.kind, s.column): s for s in self._weighted[source].compare(tally)}
        return [min(s, others[s.kind, s.column], key=lambda s: s.psi / s.limit) for s in shifts]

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
