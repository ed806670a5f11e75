"""What the stored embeddings of some of the parties can predict, by fitting small heads anew.

Masking a party in the finished model would measure how that model copes with an absence. A label
holder that drops a partner trains again, and the others then make up for some of it.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from flwr_vfl.audit.results import Results
from flwr_vfl.audit.subset_heads import SubsetHeads
from flwr_vfl.audit.trials import held_out
from flwr_vfl.data.labels.splitting import TRAIN, VALIDATION
from flwr_vfl.evaluation.bootstrap import Bootstrap, interval
from flwr_vfl.evaluation.statistics import Floats, Scored
from flwr_vfl.heads.head import Examples, feature_scale
from flwr_vfl.models.passes import forward_frozen
from flwr_vfl.prediction.embedded import Embedded

REFITS = 5
_RESAMPLES, _SUBSETS_AT_ONCE, _OUTPUTS_AT_ONCE = 80, 14, 140
# Two bottoms trained on the same columns of credit differ by this share of the sampling error that
# the score has on as many rows as they learnt from. A store has only one, so it cannot be measured.
_RETRAINING = 0.6


class Refits:
    """Compares `subsets` of the parties by `metric` on the held-out rows.

    Each gets `REFITS` heads, each on another bootstrap resample of the training rows. So an
    interval covers the chance in fitting a head as well as that in drawing the held-out rows. It
    also allows for the chance in training the parties, or a second copy of the same columns would
    seem to add something whenever its training went better.
    """

    def __init__(self, results: Results, subsets: Collection[frozenset[str]]) -> None:
        data, task, metric = results.data, results.task, results.metric
        self._data, self._task, rows = data, task, held_out(data)
        self._allowance = _RETRAINING * np.sqrt(len(rows) / results.metrics["split"]["train"])
        bootstraps = [Bootstrap(task, rows.targets, _RESAMPLES, seed) for seed in range(REFITS)]
        self._values: dict[frozenset[str], Floats] = {}
        self._deviations: dict[frozenset[str], Floats] = {}
        ordered = sorted(subsets, key=lambda subset: (len(subset), sorted(subset)))
        for subset, refits in zip(ordered, self._fit(ordered), strict=True):
            values, deviations = [], []
            for scores, bootstrap in zip(refits, bootstraps, strict=True):
                values.append(task.measure(scores, rows.targets, rows.weights).get(metric, 0.0))
                scored = Scored(task, scores, rows.targets, rows.weights)
                deviations.append(bootstrap.deviations(scored, metric)[metric])
            self._values[subset], self._deviations[subset] = np.array(values), np.stack(deviations)

    def gain(
        self, before: frozenset[str], after: frozenset[str]
    ) -> tuple[float, list[float] | None]:
        """Return how much higher `after` scores than `before`, and the 95% interval of that."""
        gains = self._values[after] - self._values[before]
        gain = float(gains.mean())
        # So few refits understate their own spread.
        spread = (gains - gain) * np.sqrt(REFITS / (REFITS - 1))
        deviations = spread[:, None] + self._deviations[after] - self._deviations[before]
        # Rolled, so that they come from other resamples than the rest.
        deviations += self._allowance * np.roll(self._deviations[after], 1, axis=0)
        return gain, interval(gain, deviations.ravel())

    def _fit(self, subsets: Sequence[frozenset[str]]) -> Iterator[Tensor]:
        """Yield each subset's scores of the held-out rows, ``[refits, rows, outputs]``."""
        data = self._data
        train, validation, rows = (
            Examples(self._features(part), part.targets, None, part.weights)
            for part in (data.part(TRAIN), data.part(VALIDATION), held_out(data))
        )
        baseline = self._task.baseline(train.targets, train.weights)
        owners = [party for party, block in data.blocks.items() for _ in range(block.shape[1])]
        size = max(1, min(_SUBSETS_AT_ONCE, _OUTPUTS_AT_ONCE // self._task.outputs))
        for start in range(0, len(subsets), size):
            batch = subsets[start : start + size]
            seen = torch.tensor([[party in subset for party in owners] for subset in batch])
            heads = SubsetHeads(self._task, seen, REFITS, baseline)
            heads.fit(train, validation)
            fitted = forward_frozen(heads, rows.features).permute(2, 3, 0, 1)
            for subset, scores in zip(batch, fitted, strict=True):
                # Rounding would otherwise give the rows an order, and guessing an AUC.
                yield scores if subset else baseline.expand_as(scores)

    def _features(self, rows: Embedded) -> Tensor:
        """Return the standardised blocks side by side, with zeros where one is absent."""
        train, blocks = self._data.part(TRAIN), []
        for index, (party, block) in enumerate(rows.blocks.items()):
            known = train.blocks[party][train.mask[:, index]]
            standard = (block - known.mean(0).nan_to_num()) / feature_scale(known, self._task)
            blocks.append(standard * rows.mask[:, index, None])
        return torch.cat(blocks, dim=1).float()
