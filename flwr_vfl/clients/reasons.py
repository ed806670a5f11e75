"""Which of a party's own columns moved its score, for itself and as the codes that it releases."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from flwr_vfl.clients.model import PartyModel
from flwr_vfl.data.names import Names
from flwr_vfl.errors import InputError
from flwr_vfl.learners.cross_fitting import CrossFitted
from flwr_vfl.schedules import SCHEDULES


def column_contributions(model: PartyModel, inputs: Tensor) -> dict[str, Tensor]:
    """Return each column's part ``[rows]`` of the party's score.

    With several classes, that is the score of the class that the party favours most.
    """
    learner = model.learner
    if not isinstance(learner, CrossFitted) or not SCHEDULES[model.record.schedule].sends_scores:
        raise InputError(
            "This model sends embeddings, which have no contributions by column. Train with "
            "--scorecard, or with the one-shot schedule."
        )
    inputs = inputs.to(model.example)
    parts, output = learner.contributions(inputs), torch.zeros(len(inputs), dtype=torch.long)
    if model.record.loss == "softmax":
        output = learner.embed(inputs).cpu().argmax(1)
    chosen = parts[torch.arange(len(inputs)), output]
    return {column.name: chosen[:, index] for index, column in enumerate(learner.columns)}


class ReasonCodes:
    """The codes that a party's `reason_codes` agree to release: at most one for each row."""

    def __init__(self, model: PartyModel, codes: Mapping[str, str]) -> None:
        self._model = model
        known = [name for name, _, _ in model.record.preprocessing["description"]]
        if isinstance(model.learner, CrossFitted):
            known += [column.name for column in model.learner.columns if column.name not in known]
        names = Names(known, f"the data of '{model.name}'")
        self._codes = {names.require(n, "column for 'reason_codes'"): c for n, c in codes.items()}
        self._texts = ["", *sorted(set(codes.values()))]

    @property
    def bits(self) -> float:
        """The most that a row's code can reveal."""
        return math.log2(len(self._texts))

    def release(self) -> Tensor:
        """Return as padded UTF-8 ``[rows, bytes]`` the code that moved each score most its way.

        It is about the rows that the model released last, as the party's hooks gave them to the
        learner. A row whose score a hook changed or withheld gets no code.
        """
        inputs, is_kept = self._model.last_release
        parts = column_contributions(self._model, inputs)
        direction = torch.stack([*parts.values()]).sum(0).sign()
        sums = torch.zeros(len(self._texts), len(inputs), dtype=torch.float64)
        for name, part in parts.items():
            # A log's statistics are named "column: ...", and take their column's code.
            if code := self._codes.get(name) or self._codes.get(name.partition(": ")[0]):
                sums[self._texts.index(code)] += part * direction
        encoded = np.array([text.encode() for text in self._texts])
        padded = torch.from_numpy(encoded.view(np.uint8).reshape(len(encoded), -1))
        return padded[sums.argmax(0) * is_kept]
