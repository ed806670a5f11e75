"""Decide on held-out rows which parties the purifier may drop on the other parties' evidence."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from flwr_vfl.defenses.numerical.blocks import expand_mask
from flwr_vfl.defenses.numerical.costs import TOLERATED_COST, HeldOut, is_small, required_strata
from flwr_vfl.defenses.numerical.search import BlockSearch
from flwr_vfl.defenses.numerical.subspace import sample_rows
from flwr_vfl.heads.head import draw_seed, fit_head, mlp_head
from flwr_vfl.hooks.server import HookContext
from flwr_vfl.models.passes import forward_frozen
from flwr_vfl.randomness import seeded

TOO_FEW_ROWS = "the validation rows are too few to tell what doubting it would cost"
UNRELATED = "their columns say too little about its own"
COSTLY = "it knows things about the target that they do not"

# How often another row's block must look worse than a row's own.
_LEAST_DISCRIMINATION = 0.7
_COST_OF_ABSENCE = 0.4
_COST_BESIDE_A_LIAR = 0.03
# The log loss of a row whose class gets 5%.
_SURE_AND_WRONG, _FEWEST_IN_GROUP = 3.0, 3


@dataclass
class _Rows:
    """Rows as `MaskedSubspace` takes them, with their targets."""

    bounded: Tensor
    exact: Tensor
    mask: Tensor
    targets: Tensor

    def __getitem__(self, rows: Tensor) -> "_Rows":
        return _Rows(self.bounded[rows], self.exact[rows], self.mask[rows], self.targets[rows])


def find_uncheckable(
    search: BlockSearch, bounded: Tensor, exact: Tensor, gains: Tensor, context: HookContext
) -> dict[str, str]:
    """Return the untrusted parties that the others cannot check, each with the reason.

    Parameters
    ----------
    bounded, exact : Tensor
        ``[n, D]``, the training and validation rows as `search` takes them.
    gains : Tensor
        ``[D]``, the factors that turn `exact` into an unbounded head's features.
    """
    assert context.targets is not None
    task, strata = context.task, context.task.strata(context.targets)
    rows = _Rows(bounded, exact, context.mask, context.targets)
    sampled = sample_rows(~context.is_validation, strata, context.generator)
    train = rows[sampled]
    chosen = sample_rows(context.is_validation, strata, context.generator)
    validation, required = rows[chosen], required_strata(strata, task.kind == "multiclass")
    estimator = _CostEstimator(search, gains, validation, context)
    held_out = HeldOut(strata[chosen], required)
    if held_out.is_enough:
        estimator.fit(train)
    reasons = {}
    for party in search.candidates:
        reason = estimator.reason(party, held_out)
        # A small group can miss the validation rows. Training rows show it, if they are not
        # overfitted: scores from sums or out of fold, under a head with one output.
        if reason in (None, UNRELATED) and task.from_scores and task.kind == "binary":
            is_alone = estimator.knows_a_group(party, train, HeldOut(strata[sampled], required))
            reason = COSTLY if is_alone else reason
        if reason:
            reasons[context.parties[party]] = reason
    return reasons


class _CostEstimator:
    """A head that can do without any blocks, and so shows what dropping one costs."""

    def __init__(
        self, search: BlockSearch, gains: Tensor, validation: _Rows, context: HookContext
    ) -> None:
        self._subspace, self._liar_sets, self._gains = search.subspace, search.liar_sets, gains
        self._task, self._generator, self._validation = context.task, context.generator, validation
        assert context.targets is not None
        self._baseline = self._task.baseline(context.targets).to(gains)
        with seeded(draw_seed(self._generator)):
            self._head = mlp_head(len(gains), self._task.outputs).to(gains)

    def fit(self, train: _Rows) -> None:
        """Fit the head, with random blocks hidden in half of the rows."""
        parts = []
        for rows in (train, self._validation):
            hidden_share = torch.rand(len(rows.mask), 1, generator=self._generator) - 0.5
            shown = torch.rand(rows.mask.shape, generator=self._generator) > hidden_share
            parts.append((self._features(rows, shown.to(rows.mask.device)), rows.targets))
        fit_head(self._head, self._task, parts[0], parts[1], self._generator, checks=5)

    def losses(self, rows: _Rows, shown: Tensor | None = None) -> Tensor:
        """Return each row's loss when only the `shown` parties ``[M]`` are visible."""
        features = self._features(rows, rows.mask if shown is None else shown)
        return self._task.losses(forward_frozen(self._head, features), rows.targets)

    def reason(self, party: int, strata: HeldOut) -> str | None:
        """Return why the others cannot check `party`, judged on the validation rows it holds."""
        held = self._validation.mask[:, party]
        rows, held_out = self._validation[held], strata[held]
        if not held_out.is_enough:
            return TOO_FEW_ROWS
        own = torch.arange(rows.mask.shape[1], device=rows.mask.device) == party
        evidence = self._subspace.evidence_of(self._residual[held], rows.mask)[:, party]
        if (
            self._discrimination(party, rows, self._residual[held], evidence)
            < _LEAST_DISCRIMINATION
        ):
            return UNRELATED
        losses, baseline = self.losses(rows), self._baseline.expand(len(evidence), -1)
        learnt = float(held_out.means(self._task.losses(baseline, rows.targets) - losses).mean())
        rise = self.losses(rows, ~own) - losses
        if not is_small(held_out.means(rise), _COST_OF_ABSENCE * learnt):
            return COSTLY
        if not is_small(_cost_of_alarms(evidence, rise, held_out), TOLERATED_COST * learnt):
            return COSTLY
        # A party that stands in for this one now may lie later, so the cost must not rest on it.
        for liars, evidence in self._evidence_without_liars:
            rise = self.losses(rows, ~liars & ~own) - self.losses(rows, ~liars | own)
            costs = _cost_of_alarms(evidence[held, party], rise, held_out)
            if not is_small(costs, _COST_BESIDE_A_LIAR * learnt):
                return COSTLY
        return None

    def knows_a_group(self, party: int, rows: _Rows, strata: HeldOut) -> bool:
        """Whether `party` rights a few `rows` of which the others are sure, and wrong."""
        others = torch.arange(rows.mask.shape[1], device=rows.mask.device) != party
        losses, without = self.losses(rows), self.losses(rows, others)
        righted = (without > _SURE_AND_WRONG) & (losses < without / 2)
        baseline = self._task.losses(self._baseline.expand(len(losses), -1), rows.targets)
        allowed = TOLERATED_COST * float(strata.means(baseline - losses).mean())
        costs = strata.means((without - losses) * righted)
        return int(righted.sum()) >= _FEWEST_IN_GROUP and not is_small(costs, allowed)

    # One pass of the autoencoder serves every party. A pass for each would take quadratic time.
    @cached_property
    def _residual(self) -> Tensor:
        rows = self._validation
        return self._subspace.left_out(rows.bounded, rows.exact, rows.mask)

    @cached_property
    def _evidence_without_liars(self) -> list[tuple[Tensor, Tensor]]:
        rows = self._validation
        return [
            (liars, self._subspace.evidence_without(rows.bounded, rows.exact, rows.mask, liars))
            for liars in self._liar_sets.to(rows.mask.device)
        ]

    def _features(self, rows: _Rows, shown: Tensor) -> Tensor:
        kept = rows.mask & shown
        filled = self._subspace.fill(rows.bounded, kept)
        return rows.exact.where(expand_mask(kept, self._subspace.widths), filled) * self._gains

    def _discrimination(self, party: int, rows: _Rows, residual: Tensor, evidence: Tensor) -> float:
        """Return how often the others find another row's block further off than the true one."""
        order = torch.randperm(len(evidence), generator=self._generator).to(evidence.device)
        # A block's prediction does not depend on the block, and its evidence on no other residual.
        predicted = rows.exact - residual
        swapped = self._subspace.evidence_of(rows.exact[order] - predicted, rows.mask)[:, party]
        return float((swapped > evidence).double().mean())


def _cost_of_alarms(evidence: Tensor, rise: Tensor, held_out: HeldOut) -> Tensor:
    """Return each stratum's mean rise in loss if blocks are dropped where the alarm goes off.

    Alarms are few, so it counts one more than occurred, and takes their cost from the 5% of the
    stratum's rows that come nearest to one, unless those that occurred cost more.
    """
    costs = []
    for rows in held_out.members():
        alarms = int((evidence[rows] > 1).sum()) + 1
        nearest = evidence[rows].topk(min(len(rows), max(alarms, len(rows) // 20, 3))).indices
        estimated = rise[rows[nearest]].mean().clamp_min(0) * alarms
        observed = rise[rows[evidence[rows] > 1]].sum()
        costs.append(torch.maximum(estimated, observed) / (len(rows) + 1))
    return torch.stack(costs)
