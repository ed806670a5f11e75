"""A scorecard's final head, in which each party adds points."""

from dataclasses import replace

import torch
from torch import Tensor

from flwr_vfl.heads.additive import AdditiveHead
from flwr_vfl.heads.calibration import fit_rescaling
from flwr_vfl.heads.final import FinalHead, HeadPlan
from flwr_vfl.heads.head import Examples, head_inputs
from flwr_vfl.heads.intervals import Interval, exact_interval
from flwr_vfl.models.passes import forward_frozen


class PointsHead(FinalHead):
    """An `AdditiveHead`, fitted by backfitting."""

    has_points = True
    module: AdditiveHead

    def __init__(self, plan: HeadPlan, like: Tensor) -> None:
        super().__init__(plan, like)
        self.module = AdditiveHead(
            plan.widths,
            plan.task,
            takes_scores=plan.takes_scores,
            max_influence=plan.max_influence,
            trusted=plan.trusted,
        ).to(like)

    def _fit(self, train: Examples, validation: Examples, generator: torch.Generator) -> None:
        module = self.module
        module.task = replace(self.task, link=self.link)
        module.fit(train, validation, generator, calibrate=True)
        if self.link.zeros:
            scores = forward_frozen(module, *head_inputs(module, train.features, train.mask))
            module.base += self.link.balance(scores, train.targets, train.weights)

    def calibrate(self, known: Examples, is_validation: Tensor) -> Tensor | None:
        """Shift the base points. A slope would carry the parties' points past their bounds."""
        rows = known.take(is_validation)
        scores = forward_frozen(self.module, *head_inputs(self.module, rows.features, rows.mask))
        rescaling = fit_rescaling(self.task, scores, rows.targets, rows.weights, keep_slope=True)
        if rescaling is not None:
            self.module.base += float(rescaling[1])
        return rescaling

    def scores(self, features: Tensor, mask: Tensor, nobody: Tensor, baseline: Tensor) -> Tensor:
        """Return the sum of the points, through the link. Absence has points too."""
        return self.link.values(self.module.forward(features, mask))

    @property
    def base(self) -> Tensor:
        """``[scores]``: what the parties' points are added to."""
        return self.module.base

    def points(self, features: Tensor, mask: Tensor) -> Tensor:
        """Return each party's points ``[rows, parties, scores]``."""
        return self.module.points(features, mask)

    def interval(
        self, features: Tensor, mask: Tensor, scores: Tensor, free: list[bool], liars: int
    ) -> Interval:
        """Return the range of `scores` with the liars at the ends of their tables."""
        points, (fewest, most) = self.points(features, mask), self.module.ranges
        below, above = (points - fewest)[:, free], (most - points)[:, free]
        if not self.link.zeros:
            return exact_interval(self.task, scores, below, above, liars)
        ends = exact_interval(self.task, self.base + points.sum(1), below, above, liars)
        low, high = (self.link.values(end[:, None])[:, 0] for end in (ends.low, ends.high))
        return replace(ends, low=low, high=high)
