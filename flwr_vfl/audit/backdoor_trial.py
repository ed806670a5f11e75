"""Train a job with backdoors in it, and measure how often their triggers work."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from flwr_vfl import storage
from flwr_vfl.attacks.backdoors import Backdoor
from flwr_vfl.data.labels import read_labels
from flwr_vfl.data.splitting import TEST, TRAIN
from flwr_vfl.jobs.job import Job
from flwr_vfl.jobs.prediction import predict
from flwr_vfl.jobs.training import run_job
from flwr_vfl.strategies.rows import JobRows

Plant = Callable[[str, Sequence[str], bool], Backdoor]
"""Given a party, the known ids of the target class and whether to trigger, returns its attack."""

_KNOWN_ROWS = 10
_TRIGGERED_ROWS = 2000


class BackdoorTrial:
    """One seeded job, and the rows on which a backdoor towards class number `target` is judged."""

    def __init__(self, job: Job, target: int) -> None:
        secret = job.secret_of("server")
        assert secret is not None, "the trial must know the split in advance"
        labels = read_labels(job.labels, job)
        split = JobRows(labels, job, secret).split.numpy()
        self._job, self.target = job, labels.target.classes[target]
        self._known = labels.ids[(split == TRAIN) & (labels.values == target)][
            :_KNOWN_ROWS
        ].tolist()
        others = np.flatnonzero((split == TEST) & (labels.values != target))
        self._victims = np.random.default_rng(0).permutation(labels.written_ids[others])
        self._victims = self._victims[:_TRIGGERED_ROWS]
        only_ids = self._victims, np.zeros((len(self._victims), 1))
        self._rows = only_ids if labels.features is None and isinstance(job.id, str) else job.labels

    def train(self, out: Path, attackers: Sequence[str], plant: Plant, **settings: Any) -> Any:
        """Train into `out` with these attackers, unless that is done, and return the metrics."""
        if (out / "metrics.json").exists():
            return storage.load_json(out / "metrics.json", "metrics")
        parties = dict(self._job.parties)
        for name in attackers:
            hooks = (*parties[name].hooks, plant(name, self._known, False))
            parties[name] = type(parties[name]).model_validate(
                dict(parties[name]) | {"hooks": hooks}
            )
        return run_job(self._job.model_copy(update={"out": out, "parties": parties, **settings}))

    def rate(
        self, out: Path, attacker: str | None, plant: Plant, absent: Sequence[str] = ()
    ) -> float:
        """Return the share of other classes' test rows that the model in `out` gives the target.

        `attacker` triggers on all of them. Without one, this is the model's own rate of error.
        """
        parties: dict[str, Mapping[str, Any]] = {}
        for name, party in self._job.parties.items():
            attack = [plant(name, self._known, True)] if name == attacker else []
            if name not in absent:
                parties[name] = dict(party) | {"hooks": (*party.hooks, *attack)}
        told = predict(out, parties, rows=self._rows, hooks=self._job.hooks, head=self._job.head)
        judged = told["prediction"][pd.Index(told["id"]).isin(self._victims)]
        return float((judged == self.target).mean())
