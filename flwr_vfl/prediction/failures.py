"""What a prediction does about parties that failed: go on, leave rows empty, or refuse."""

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
    """Goes on without a failed party only if it is optional, or the others can stand in for it."""

    def __init__(self, stand_ins: StandIns, options: PredictionSettings) -> None:
        self._stand_ins, self._options = stand_ins, options

    def objection(self, failed: Collection[str], absent: Collection[str]) -> str | None:
        """Return why there is no answer without `failed`, where `absent` are gone in any case."""
        if not (needed := {*failed} - {*self._options.optional}):
            return None
        if not self._options.continue_without:
            return "'continue_without' is false."
        verdict = self._stand_ins.judge(needed, {*absent, *failed} - needed)
        return None if verdict.can_stand_in else f"The others cannot stand in: {verdict.evidence}."

    def check(self, failures: Mapping[str, str], absent: Collection[str]) -> None:
        """Raise a `NeededError` if there is an `objection`. `failures` has each party's cause."""
        if objection := self.objection(failures, absent):
            needed = {p: why for p, why in failures.items() if p not in self._options.optional}
            raise NeededError(needed, objection)

    def unanswerable(self, parties: Sequence[str], held: Flags, failed: Flags) -> Flags:
        """Return the rows ``[rows]`` in which those who hold them cannot stand in for the failed.

        `held` and `failed` are ``[rows, parties]``.
        """
        refused, names = np.asarray(failed.any(1)), np.array(parties)
        if not refused.any():
            return refused
        patterns, which, counts = np.unique(
            np.hstack([held, failed])[refused], axis=0, return_inverse=True, return_counts=True
        )
        is_refused = np.ones(len(patterns), bool)
        for at in np.argsort(-counts)[:_MOST_PATTERNS]:
            has, lost = np.split(patterns[at], 2)
            objection = self.objection(names[lost].tolist(), names[~has & ~lost].tolist())
            is_refused[at] = not has.any() or objection is not None
        refused[refused.copy()] = is_refused[which]
        return refused


def emptied(frame: pd.DataFrame, rows: Flags) -> pd.DataFrame:
    """Return the predictions without any answer in `rows`: no class, figure or certificate."""
    if not rows.any():
        return frame
    answers = {name: frame[name] for name in frame if name not in _NEVER_EMPTIED}
    blanks = {"certified": False, "reasons": ""}
    return frame.assign(
        **{str(n): cells.mask(rows, blanks.get(str(n), np.nan)) for n, cells in answers.items()}
    )


def joined_names(parties: Sequence[str], flags: Flags) -> NDArray[np.object_]:
    """Return for each row of `flags` ``[rows, parties]`` the flagged parties, joined by ``|``."""
    cells = np.full(len(flags), "", dtype=object)
    for party, rows in zip(parties, flags.T, strict=True):
        cells[rows] = np.where(cells[rows] == "", party, cells[rows] + f"|{party}")
    return cells


def named_flags(parties: Sequence[str], cells: "pd.Series[str]") -> Flags:
    """Undo `joined_names`."""
    which, distinct = pd.factorize(cells)
    flags = [[party in cell.split("|") for party in parties] for cell in distinct]
    return np.array(flags, bool).reshape(-1, len(parties))[which]
