"""Whether the other parties can stand in for some, judged on a model's validation rows.

The rows are scored with and without those parties. The *agreement* is the share of the variance of
the full answers that the reduced ones reproduce, as in R². It is taken for each class or target and
then averaged, so a rare class counts as much as a common one, and a large change on a few rows
counts for more than a small one on many.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flwr_vfl.data.labels.splitting import VALIDATION
from flwr_vfl.errors import InputError
from flwr_vfl.model_settings import tensor_like
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.model import ServerModel

# A probability or a value is acted on as it is. Among many classes only the first place is.
_NEEDED = {"binary": 0.9, "regression": 0.9, "multiclass": 0.7}
_NEEDED_OF_EACH_CLASS = 0.3
_FEWEST_ROWS = 20


@dataclass(frozen=True)
class Verdict:
    """Whether the others can stand in, and the evidence as a figure and as a clause."""

    can_stand_in: bool
    agreement: float | None
    evidence: str


class StandIns:
    """Verdicts from the validation rows that the model in `folder` was stored with."""

    def __init__(self, model: ServerModel, folder: Path) -> None:
        self._model, self._folder = model, folder
        self._verdicts: dict[tuple[frozenset[str], frozenset[str]], Verdict] = {}
        self._answers: dict[frozenset[str], Tensor] = {}

    def judge(self, failed: Collection[str], absent: Collection[str] = ()) -> Verdict:
        """Return the verdict on going on without `failed`, where `absent` are gone in any case."""
        key = frozenset(failed), frozenset(absent)
        if key not in self._verdicts:
            self._verdicts[key] = self._judge(*key)
        return self._verdicts[key]

    def of_party(self, party: str) -> dict[str, Any]:
        """Return the verdict on one party, as ``metrics.json`` has it."""
        verdict = self.judge([party])
        return {"others_can_stand_in": verdict.can_stand_in, "agreement": verdict.agreement}

    def _judge(self, failed: frozenset[str], absent: frozenset[str]) -> Verdict:
        if (rows := self._rows) is None:
            return Verdict(False, None, "the model's stored validation rows are gone or damaged")
        if failed | absent >= set(rows.blocks):
            return Verdict(False, 0.0, "no other side has the rows")
        # Rows that these parties lacked cannot change, and would make any party look dispensable.
        held = rows.mask[:, [party in failed for party in rows.blocks]].any(1)
        if (count := int(held.sum())) < _FEWEST_ROWS:
            return Verdict(False, None, f"{count} validation rows are too few to tell")
        full, reduced = self._without(absent)[held], self._without(absent | failed)[held]
        errors, variances = (full - reduced).square().mean(0), full.var(0, correction=0)
        each = (1 - errors / variances.clamp_min(1e-12)).clamp_min(0)
        agreement, needed = float(each.mean()), _NEEDED[self._model.task.kind]
        is_many = self._model.task.kind == "multiclass"
        least = _NEEDED_OF_EACH_CLASS if is_many else needed
        if agreement >= needed and each.min() < least:
            which = "class" if is_many else "target"
            figures = f"{each.min():.1%} for one {which}, where {least:.0%} is needed"
        else:
            figures = f"{agreement:.1%}, where {needed:.0%} is needed"
        evidence = f"on {count:,} validation rows their answers' agreement is {figures}"
        return Verdict(agreement >= needed and bool(each.min() >= least), agreement, evidence)

    def _without(self, parties: frozenset[str]) -> Tensor:
        """Return the probabilities or values ``[rows, outputs]``."""
        if parties not in self._answers:
            rows = self._rows
            assert rows is not None
            mask = rows.mask & rows.mask.new_tensor([p not in parties for p in rows.blocks])
            blocks = {p: block * (p not in parties) for p, block in rows.blocks.items()}
            scores = self._model.predict(blocks, mask).scores.double()
            self._answers[parties] = scores if self._model.task.is_regression else scores.softmax(1)
        return self._answers[parties]

    @cached_property
    def _rows(self) -> Embedded | None:
        try:
            sample = Embedded.load_sample(self._folder, tensor_like(self._model.settings).device)
        except InputError:
            return None
        return sample[torch.eq(sample.split, VALIDATION)]
