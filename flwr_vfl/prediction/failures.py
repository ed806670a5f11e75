"""What a prediction does about parties that failed: go on, leave rows empty, or refuse."""

import threading
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flwr_vfl.errors import PartyError
from flwr_vfl.prediction.settings import PredictionSettings
from flwr_vfl.prediction.stand_ins import StandIns

Flags = NDArray[np.bool_]

_MOST_PATTERNS = 32
_NEVER_EMPTIED = ("id", "missing", "suspects")


class NeededError(PartyError):
    """Some `parties` failed, and there is no answer without them."""

    def __init__(self, failures: Mapping[str, str], reason: str) -> None:
        self.parties = sorted(failures)
        causes = (f"Cannot go on without the party '{p}': {failures[p]}" for p in self.parties)
        super().__init__(" ".join([*causes, reason]), self.parties[0], "needed")


class FailureRule:
    """Goes on without a failed party only if it is optional, or the others can stand in for it.

    Attributes
    ----------
    running : Lock
        Held by whoever runs the model, whose hooks need not be thread-safe.
    """

    def __init__(
        self, parties: Sequence[str], stand_ins: StandIns, options: PredictionSettings
    ) -> None:
        self._parties, self._stand_ins, self._options = parties, stand_ins, options
        self.running = threading.Lock()

    def check(self, failures: Mapping[str, str], absent: Collection[str]) -> None:
        """Raise a `NeededError` if no row has an answer without the parties in `failures`.

        `failures` has each one's cause, and the parties that are `absent` are gone in any case.
        """
        if failures and (objection := self._objection(failures, absent)):
            needed = {p: why for p, why in failures.items() if p not in self._options.optional}
            raise NeededError(needed or failures, objection)

    def without_guesses(
        self,
        frame: pd.DataFrame,
        failures: Mapping[str, str],
        asked: Mapping[str, Flags],
        notes: list[str],
    ) -> pd.DataFrame:
        """Add the column ``failed``, and empty the rows of which too little is known.

        `asked` has for each party the rows that were not cached.
        """
        parties, nobody = self._parties, np.zeros(len(frame), bool)
        failed = np.stack([asked[p] if p in failures else nobody for p in parties], axis=1)
        held = ~named_flags(parties, frame["missing"])
        refused = self._unanswerable(held, failed)
        if failures and refused.all():
            raise NeededError(failures, "Those that could stand in lack the rows.")
        if refused.any():
            notes.append(
                f"{refused.sum():,} row(s) have no prediction: a party failed, and those that "
                "could stand in for it lack them."
            )
        if (unknown := ~held.any(1) & ~refused).any():
            notes.append(
                f"{unknown.sum():,} row(s) have no prediction: no party gave anything for them. "
                "Ids are compared as in training, so leading zeros and case can matter."
            )
        return _emptied(frame, refused | unknown).assign(failed=_joined_names(parties, failed))

    def _objection(self, failed: Collection[str], absent: Collection[str]) -> str | None:
        if {*failed, *absent} >= {*self._parties}:
            return "No other side has the rows."
        if not (needed := {*failed} - {*self._options.optional}):
            return None
        if not self._options.continue_without:
            return "'continue_without' is false."
        with self.running:
            verdict = self._stand_ins.judge(
                needed, ({*absent, *failed} & {*self._parties}) - needed
            )
        return None if verdict.can_stand_in else f"The others cannot stand in: {verdict.evidence}."

    def _unanswerable(self, held: Flags, failed: Flags) -> Flags:
        """Return the rows whose holders cannot stand in for the failed. Both are by party too."""
        refused, names = np.asarray(failed.any(1)), np.array(self._parties)
        if not refused.any():
            return refused
        patterns, which, counts = np.unique(
            np.hstack([held, failed])[refused], axis=0, return_inverse=True, return_counts=True
        )
        is_refused = np.ones(len(patterns), bool)
        for at in np.argsort(-counts)[:_MOST_PATTERNS]:
            has, lost = np.split(patterns[at], 2)
            is_refused[at] = bool(self._objection(names[lost].tolist(), names[~has].tolist()))
        refused[refused.copy()] = is_refused[which]
        return refused


def _emptied(frame: pd.DataFrame, rows: Flags) -> pd.DataFrame:
    """Return the predictions without any answer in `rows`: no class, figure or certificate."""
    if not rows.any():
        return frame
    answers = {name: frame[name] for name in frame if name not in _NEVER_EMPTIED}
    blanks = {"certified": False, "reasons": ""}
    return frame.assign(
        **{str(n): cells.mask(rows, blanks.get(str(n), np.nan)) for n, cells in answers.items()}
    )


def _joined_names(parties: Sequence[str], flags: Flags) -> NDArray[np.object_]:
    """Return for each row of `flags` ``[rows, parties]`` the flagged parties, joined by ``|``."""
    cells = np.full(len(flags), "", dtype=object)
    for party, rows in zip(parties, flags.T, strict=True):
        cells[rows] = np.where(cells[rows] == "", party, cells[rows] + f"|{party}")
    return cells


def named_flags(parties: Sequence[str], cells: "pd.Series[str]") -> Flags:
    """Return ``[rows, parties]``, true where a cell of names joined by ``|`` has the party."""
    which, distinct = pd.factorize(cells)
    flags = [[party in cell.split("|") for party in parties] for cell in distinct]
    return np.array(flags, bool).reshape(-1, len(parties))[which]
