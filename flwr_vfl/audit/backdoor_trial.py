"""Train a job with backdoors in it, and measure how often their triggers work."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from flwr_vfl.attacks.backdoors import Backdoor
from flwr_vfl.clients.settings import Party
from flwr_vfl.data.labels.splitting import TEST, TRAIN
from flwr_vfl.errors import InputError
from flwr_vfl.simulation.job import Job, rows_of
from flwr_vfl.simulation.prediction import predict
from flwr_vfl.simulation.training import run_job

_KNOWN_ROWS = 10
_TRIGGERED_ROWS = 2000


class BackdoorTrial:
    """One seeded job, and the rows on which a backdoor towards class number `target` is judged.

    The trial tells each attack the `known` rows, and when to trigger.
    """

    def __init__(self, job: Job, target: int) -> None:
        rows = rows_of(job)
        labels, split = rows.labels, rows.split.numpy()
        self._job, self.target = job, labels.target.classes[target]
        known = labels.ids[(split == TRAIN) & (labels.values == target)]
        self._known = known[:_KNOWN_ROWS].tolist()
        others = np.flatnonzero((split == TEST) & (labels.values != target))
        if not len(others) or not len(known):
            raise InputError("One class is too rare to judge a backdoor by.")
        self._victims = np.random.default_rng(0).permutation(labels.written_ids[others])
        self._victims = self._victims[:_TRIGGERED_ROWS]
        only_ids = self._victims, np.zeros((len(self._victims), 1))
        self._rows = only_ids if labels.features is None and isinstance(job.id, str) else job.labels

    def train(self, out: Path, attacks: Mapping[str, Backdoor], defense: str) -> dict[str, Any]:
        """Train into `out` with each party's attack, and return the metrics."""
        changes = {"out": out, "parties": self.armed(attacks), "defense": defense}
        return run_job(self._job.model_copy(update=changes))

    def rate(self, out: Path, attacks: Mapping[str, Backdoor], absent: Sequence[str] = ()) -> float:
        """Return the share of other classes' test rows that the model in `out` gives the target.

        The `attacks` trigger on all of them. Without any, this is the model's own rate of error.
        """
        armed = self.armed(attacks, triggered=True)
        parties = {name: dict(party) for name, party in armed.items() if name not in absent}
        told = predict(out, parties, rows=self._rows, hooks=self._job.hooks, head=self._job.head)
        judged = told["prediction"][pd.Index(told["id"]).isin(self._victims)]
        return float((judged == self.target).mean())

    def armed(
        self, attacks: Mapping[str, Backdoor], *, triggered: bool = False
    ) -> dict[str, Party]:
        """Return the job's parties, with the attacks among their hooks."""
        parties = dict(self._job.parties)
        for name, attack in attacks.items():
            hooks = (*parties[name].hooks, replace(attack, known=self._known, triggered=triggered))
            parties[name] = Party.model_validate(dict(parties[name]) | {"hooks": hooks})
        return parties
