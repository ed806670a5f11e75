"""A head in which each party adds points, within a range that nothing it sends can leave."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from flwr_vfl.heads.backfitting import Table, backfit
from flwr_vfl.heads.head import Examples, Head, draw_seed, fit_head
from flwr_vfl.models.levels import fit_levels, nearest_level
from flwr_vfl.models.task import Task, as_outputs, encode_targets, score_count
from flwr_vfl.randomness import seeded

_KNOTS = 48
_MOST_ROWS = 300_000


class AdditiveHead(Head):
    """``base + Σ points``, where a party's points are a rising, piecewise linear map of its score.

    Beyond the scores of its training rows the map is constant, and the points of absence lie
    within it. So a party's points stay in `ranges` whatever it sends, now or in training.

    Parameters
    ----------
    takes_scores : bool
        Whether the blocks are scores already. Otherwise each is mapped to scores by a dense layer.
    max_influence : float, optional
        The largest size of the points of a party that is not `trusted`, on the link's scale: in
        log-odds, deviations of the target or logarithms. Each logit of several classes has half.

    Attributes
    ----------
    knots, table : Tensor
        ``[parties, scores, knots]``: scores and their points, padded by repeating the last.
    absent : Tensor
        ``[parties, scores]``.
    """

    knots: Tensor
    table: Tensor
    absent: Tensor
    base: Tensor

    def __init__(
        self,
        widths: Mapping[str, int],
        task: Task,
        *,
        takes_scores: bool = False,
        max_influence: float | None = None,
        trusted: Collection[str] = (),
    ) -> None:
        super().__init__(widths, task.outputs)
        self.task, count = task, score_count(task)
        bound = (max_influence or math.inf) / (2 if task.kind == "multiclass" else 1)
        # A little less, so that rounding cannot carry the points past it.
        self._bounds = [math.inf if party in trusted else bound * (1 - 1e-6) for party in widths]
        self.projections = nn.ModuleList(
            nn.Identity() if takes_scores and width == count else nn.Linear(width, count)
            for width in widths.values()
        )
        for name in ("knots", "table"):
            self.register_buffer(name, torch.zeros(len(widths), count, _KNOTS))
        self.register_buffer("absent", torch.zeros(len(widths), count))
        self.register_buffer("base", torch.zeros(count))

    def forward(self, features: Tensor, mask: Tensor) -> Tensor:
        """Return the scores ``[rows, outputs]``."""
        return as_outputs(self.task, self.base + self.points(features, mask).sum(1))

    def points(self, features: Tensor, mask: Tensor) -> Tensor:
        """Return each party's points, ``[rows, parties, scores]``."""
        scores = self._scores(features).permute(1, 2, 0).contiguous()
        above = torch.searchsorted(self.knots, scores.detach()).clamp(1, _KNOTS - 1)
        start, end = self.knots.gather(2, above - 1), self.knots.gather(2, above)
        share = ((scores - start) / (end - start).clamp_min(1e-30)).clamp(0, 1)
        points = self.table.gather(2, above - 1).lerp(self.table.gather(2, above), share)
        return points.permute(2, 0, 1).where(mask[:, :, None], self.absent).clamp(*self.ranges)

    @property
    def ranges(self) -> tuple[Tensor, Tensor]:
        """The fewest and the most points that each party can add, ``[parties, scores]``."""
        return self.table[:, :, 0], self.table[:, :, -1]

    def fit(
        self,
        train: Examples,
        validation: Examples,
        generator: torch.Generator,
        *,
        calibrate: bool = False,
    ) -> None:
        """Fit the tables by penalised maximum likelihood. `calibrate` is that of `backfit`."""
        if len(train.targets) > _MOST_ROWS:
            train = train.take(torch.randperm(len(train.targets), generator=generator)[:_MOST_ROWS])
        if any(isinstance(layer, nn.Linear) for layer in self.projections):
            self._fit_projections(train, validation, generator)
            # Embeddings fit their training rows too well, unlike out-of-fold scores.
            train = validation if len(validation.targets) >= 10 * _KNOTS else train
        assert train.mask is not None
        with torch.no_grad():
            scores, mask = self._scores(train.features).cpu(), train.mask.cpu()
        places = [(p, o) for p in range(len(self.widths)) for o in range(scores.shape[2])]
        tables = [self._empty_table(scores[:, p, o], mask[:, p], p, o) for p, o in places]
        link, encoded = self.task.link, encode_targets(self.task, train.targets).double().cpu()
        targets = (link.relative(encoded) if link.is_log else encoded).numpy()
        weights = np.ones(len(targets)) if train.weights is None else train.weights.cpu().numpy()
        base = backfit(tables, self.task, targets, weights, calibrate=calibrate)
        self.base.copy_(torch.from_numpy(base))
        for place, table in zip(places, tables, strict=True):
            padding = 0, _KNOTS - len(table.knots)
            self.knots[place].copy_(torch.from_numpy(np.pad(table.knots, padding, "edge")))
            self.table[place].copy_(torch.from_numpy(np.pad(table.points[:-1], padding, "edge")))
            self.absent[place] = table.points[-1]

    def _scores(self, features: Tensor) -> Tensor:
        blocks = zip(self.projections, features.split(list(self.widths.values()), 1), strict=True)
        return torch.stack([layer(block) for layer, block in blocks], dim=1)

    def _empty_table(self, scores: Tensor, held: Tensor, party: int, output: int) -> Table:
        knots = scores[held].unique() if held.any() else scores.new_zeros(1)
        if len(knots) > _KNOTS:
            knots = fit_levels(scores[held, None], _KNOTS)[:, 0]
        levels = nearest_level(scores[:, None], knots[:, None]).where(held, len(knots))
        points = np.zeros(len(knots) + 1)
        return Table(output, knots.double().numpy(), levels.numpy(), self._bounds[party], points)

    def _fit_projections(
        self, train: Examples, validation: Examples, generator: torch.Generator
    ) -> None:
        """Fit each dense layer as a head on its party's embeddings alone."""
        edges = np.cumsum([0, *self.widths.values()])
        for party, layer in enumerate(self.projections):
            if isinstance(layer, nn.Linear):
                parts = []
                for rows in (train, validation):
                    assert rows.mask is not None
                    block = rows.features[:, edges[party] : edges[party + 1]]
                    parts.append(rows._replace(features=block).take(rows.mask[:, party]))
                with seeded(draw_seed(generator)):
                    layer.reset_parameters()
                padding = nn.ConstantPad1d((self.outputs - layer.out_features, 0), 0.0)
                head = nn.Sequential(layer.requires_grad_(), padding)
                fit_head(head, self.task, parts[0], parts[1], generator)
