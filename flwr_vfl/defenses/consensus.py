"""Overrule the final head where the parties that could all be honest agree against it."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from flwr_vfl.defenses.arguments import Liars, checked
from flwr_vfl.defenses.checkability import COSTLY
from flwr_vfl.defenses.fitted import FittedHook
from flwr_vfl.defenses.numerical.blocks import expand_mask
from flwr_vfl.defenses.numerical.consensus import ABSTAIN, Panels
from flwr_vfl.defenses.numerical.costs import TOLERATED_COST, HeldOut, is_small, required_strata
from flwr_vfl.defenses.numerical.scaling import lower_median, quantile
from flwr_vfl.defenses.quarantine import Quarantine
from flwr_vfl.heads.head import Examples, draw_seed, fit_head, mlp_head
from flwr_vfl.hooks.server import Blocks, Hook, HookContext, join
from flwr_vfl.models.task import Task, rows_of
from flwr_vfl.randomness import derive_generator, seeded

_MOST_ROWS = 100_000
_TOLERATED_MISTAKES = 0.01
_COVERAGE = 0.99
_FAR_OFF = 5.0
_RARE = 5
_SEE_INTERVALS = ", as far as the columns 'low' and 'high' of --certify show."


class _PanelHeads(nn.Module):
    enforced: Tensor
    slack: Tensor

    def __init__(self, panels: Panels, widths: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.columns = expand_mask(panels.members, widths)
        self.heads = nn.ModuleList(mlp_head(int(own.sum()), outputs) for own in self.columns)
        self.register_buffer("enforced", torch.zeros(len(panels.accused), dtype=torch.bool))
        self.register_buffer("slack", torch.zeros(len(panels.accused), outputs))


@checked
class Consensus(FittedHook):
    """Bound the liars' influence by a rule that nothing they send in training can loosen.

    `flwr_vfl.defenses.numerical.consensus` has the rule and its proof. A class that holds under
    some hypothesis is the prediction, and otherwise the head decides, unless among many classes it
    is far from every hypothesis. A value is kept within the range that each hypothesis's panels
    give, widened until it covers 99% of the validation targets.

    Parameters
    ----------
    liars : int
        How many parties may lie or be absent at once.
    overrule : str
        Where one party carries the signal, the others agree on the majority class, and overruling
        it ruins the model. So ``"auto"`` enforces only hypotheses that cost next to nothing on the
        validation rows. Certified predictions enforce all, unless the parties have levels.
    """

    liars: Liars = 1
    overrule: Literal["auto", "always", "never"] = "auto"

    corrects = holds_to_levels = True

    def requires(self) -> Sequence[Hook]:
        """Return quarantine, without which a liar could train the honest parties' bottoms."""
        return [Quarantine()]

    def tolerated_liars(self, task: Task) -> int | None:
        """Return `liars`, unless the task has no classes to certify."""
        return None if task.is_regression else self.liars

    def build(self, widths: Sequence[int], suspect: Sequence[bool], outputs: int) -> nn.Module:
        """Create a head per panel."""
        self.panels = Panels(suspect, self.liars)
        self._own = _PanelHeads(self.panels, widths, outputs)
        return self._own

    def fit(self, embeddings: Blocks, context: HookContext) -> None:
        """Fit each panel's head on what its own members sent, and on nothing else."""
        mask, targets = context.available, context.targets
        joined, strata = self.begin_fit(context.received or embeddings, mask, context)
        assert targets is not None
        self._required = required_strata(strata, context.task.kind == "multiclass")
        self._baseline = context.task.baseline(targets, context.weights).to(joined)
        self._has_held_out = bool(context.is_validation.any())
        # The stream's position depends on which rows a liar claims to hold, so use its seed.
        key = context.generator.initial_seed().to_bytes(8)
        features = self.scaler(joined, mask)
        for index, members in enumerate(self.panels.members):
            generator = derive_generator(key, index)
            held, columns = mask[:, members].any(1), self._own.columns[index]
            parts = []
            for part in (~context.is_validation, context.is_validation):
                rows = (held & part).nonzero()[:, 0]
                rows = rows[torch.randperm(len(rows), generator=generator)[:_MOST_ROWS]]
                parts.append(
                    Examples(
                        features[rows][:, columns],
                        targets[rows],
                        None,
                        rows_of(context.weights, rows),
                    )
                )
            with seeded(draw_seed(generator)):
                head = mlp_head(int(columns.sum()), context.task.outputs).to(features)
            fit_head(head, context.task, parts[0], parts[1], generator, checks=8)
            self._own.heads[index] = head.requires_grad_(False)

    @property
    def always_overrules(self) -> bool:
        """Whether ordinary predictions follow the same rule as certified ones."""
        return bool(self._own.enforced.all())

    def panel_scores(self, embeddings: Blocks, mask: Tensor) -> Tensor:
        """Return every panel's scores, ``[rows, panels, outputs]``."""
        joined = join(embeddings)
        self.place(joined)
        features = self.scaler(joined, mask)
        pairs = zip(self._own.heads, self._own.columns, strict=True)
        return torch.stack([head(features[:, columns]) for head, columns in pairs], dim=1)

    def after_head(self, scores: Tensor, context: HookContext) -> Tensor:
        """Return the head's scores, corrected where the panels overrule it."""
        self.place(scores)
        if not context.correct:
            return scores
        if not len(self.panels):
            if context.phase == "calibrate":
                context.findings["not_overruled"] = [
                    party for party in context.parties if party not in context.trusted
                ]
            if context.certify and not context.task.is_regression:
                context.certified = torch.zeros_like(context.mask[:, 0])
            if (
                context.phase == "calibrate"
                and self.liars
                and set(context.parties) - set(context.trusted)
            ):
                context.notes.append(
                    f"With {self.liars} possible liar(s), an honest majority takes "
                    f"{2 * self.liars + 1} untrusted parties. There are fewer, so a careful liar "
                    "can steer predictions"
                    + (
                        _SEE_INTERVALS
                        if context.has_intervals
                        else ", and 0% of them can be certified."
                    )
                )
            return scores
        panels = self.panel_scores(context.received, context.available)
        if context.task.is_regression:
            return self._confine(scores, panels, context)
        return self._overrule(scores, panels, context)

    def _voting(self, context: HookContext) -> Tensor:
        # A block loses its vote only for its own size, or a liar could take honest votes away.
        return context.available & self.scaler.within_radius(join(context.received))

    def _overrule(self, scores: Tensor, panels: Tensor, context: HookContext) -> Tensor:
        task, mask = context.task, context.available
        votes = task.decide(panels.flatten(0, 1)).view(panels.shape[:2])
        voting, decided = self._voting(context), task.decide(scores)
        holding = self.panels.verdicts(votes, voting)
        if task.kind == "multiclass":
            # An absent party counts as one of the `liars`, so a panel may then include a real
            # one. Only in such rows are the purifier's drops taken into account.
            unsuspected = voting & (context.mask | mask.all(1, keepdim=True))
            support = self.panels.support(panels.detach().log_softmax(2), unsuspected)

        def verdicts_of(enforced: Tensor) -> Tensor:
            verdicts = holding.where(enforced | context.certify, ABSTAIN)
            if task.kind != "multiclass":
                return verdicts
            undecided = (verdicts == ABSTAIN).all(1, keepdim=True)
            return torch.where(undecided, _nearest(support, enforced, decided), verdicts)

        def corrected(verdict: Tensor) -> Tensor:
            overruled = ((verdict != ABSTAIN) & (verdict != decided))[:, None]
            return torch.where(overruled, _just_winning(scores, verdict.clamp_min(0), task), scores)

        if context.phase == "calibrate":
            assert context.targets is not None
            mistakes = (holding != ABSTAIN) & (holding != context.targets[:, None])
            self._calibrate(scores, lambda h: corrected(verdicts_of(h).amax(1)), mistakes, context)
        if context.certify:
            context.certified = self.panels.certified(holding, mask)
        verdicts = verdicts_of(self._own.enforced)
        verdict, hypothesis = verdicts.max(1)
        if self.panels.accused.sum(1).max() == self.liars:
            alone = (verdicts != ABSTAIN).sum(1) == 1
            accused = self.panels.accused.to(mask.device)[hypothesis] & mask
            named = accused & (alone & (verdict != decided))[:, None]
            context.suspects = context.suspects | named
        return corrected(verdict)

    def _confine(self, scores: Tensor, panels: Tensor, context: HookContext) -> Tensor:
        low, high = self.panels.ranges(panels, self._voting(context))
        slack = self._own.slack

        def corrected(enforced: Tensor) -> Tensor:
            # Any two ranges share a panel's value, so together they always leave room.
            room = slack.where(enforced[:, None], torch.inf)
            return scores.clamp((low - room).amax(1), (high + room).amin(1))

        if context.phase == "calibrate":
            assert context.targets is not None
            targets = context.targets[:, None]
            excess = torch.maximum(low - targets, targets - high).clamp_min(0)
            ranged = low.isfinite().flatten(1)
            needed = [
                quantile(column[known], _COVERAGE) if known.any() else column.new_tensor(torch.inf)
                for column, known in zip(excess.flatten(1).T, ranged.T, strict=True)
            ]
            slack.copy_(torch.stack(needed).view_as(slack))
            self._calibrate(scores, corrected, (excess > slack).any(2), context)
            widths = lower_median((high - low + 2 * slack).nan_to_num(posinf=torch.nan), 0)
            if (widths := widths[self._own.enforced]).isfinite().any():
                context.notes.append(
                    "Where the others can overrule a party, they pin a value down only to a range "
                    f"{widths.nan_to_num().max():.1f} standard deviations of the target wide. A "
                    "careful lie from that party can move the prediction within it."
                )
        return corrected(self._own.enforced)

    def _calibrate(
        self,
        scores: Tensor,
        corrected: Callable[[Tensor], Tensor],
        mistakes: Tensor,
        context: HookContext,
    ) -> None:
        """Choose the hypotheses to enforce.

        Parameters
        ----------
        corrected : callable
            Given which hypotheses ``[H]`` to enforce, returns the corrected scores.
        mistakes : Tensor
            ``[n, H]``, true where a hypothesis rules the true target out.
        """
        task, targets, mask = context.task, context.targets, context.available
        assert targets is not None
        losses, complete = task.losses(scores, targets), mask.all(1)
        without_features = task.losses(self._baseline.expand_as(scores), targets)
        held_out = HeldOut(task.strata(targets), self._required)
        judged = held_out[complete]
        learnt = torch.stack(
            [
                judged.means((without_features - task.losses(panel, targets))[complete]).mean()
                for panel in self.panel_scores(context.received, mask).unbind(1)
            ]
        ).cpu()

        reasons = context.findings.get("not_checked", {})
        knows_more = torch.tensor([reasons.get(party) == COSTLY for party in context.parties])
        # Where no class is rare, each shows the cost of overruling for itself. With levels that
        # decides alone, since no certified prediction would enforce what is left out here.
        if context.has_intervals and task.kind == "multiclass" and judged.is_enough:
            counts = targets.bincount(minlength=task.outputs)
            knows_more &= bool(_RARE * counts.min() < counts.max())

        def is_cheap(hypothesis: int) -> bool:
            if (self.panels.accused[hypothesis] & knows_more).any():
                return False
            if not judged.is_enough:
                # The accused cannot change the mistakes, so withholding rows does not free them.
                rows = mask[:, ~self.panels.accused[hypothesis]].all(1)
                wrong = held_out[rows].means(mistakes[rows, hypothesis].to(scores))
                return held_out[rows].is_enough and is_small(wrong, _TOLERATED_MISTAKES)
            only = torch.arange(len(self._own.enforced), device=mask.device) == hypothesis
            rise = (task.losses(corrected(only), targets) - losses).clamp_min(0)
            costs = judged.means(rise[complete])
            # A panel that has learnt little votes for the common class on every row. Enforcing its
            # hypothesis then stops few lies, so the cost that is accepted for it is lowered too.
            weakest = learnt[self.panels.free[hypothesis]].min().clamp_min(0)
            allowed = TOLERATED_COST * float(weakest**2 / learnt.max().clamp_min(1e-9))
            return is_small(costs, allowed) and not self._rests_on_a_liar(hypothesis, learnt)

        if self.overrule == "auto":
            cheap = [self._has_held_out and is_cheap(h) for h in range(len(self._own.enforced))]
            self._own.enforced.copy_(torch.tensor(cheap))
        else:
            self._own.enforced.fill_(self.overrule == "always")
        exempt = self.panels.accused[~self._own.enforced.cpu()].any(0)
        names = [party for party, free in zip(context.parties, exempt, strict=True) if free]
        context.findings["not_overruled"] = names
        if names and self.overrule == "auto":
            harm = (
                "move the predicted value freely."
                if task.is_regression
                else "change the predicted class, unless you predict with --certify. Any party's "
                "careful lie can move the probabilities."
            )
            harm = f"move a prediction{_SEE_INTERVALS}" if context.has_intervals else harm
            context.notes.append(
                f"The other parties never overrule {', '.join(names)}: the validation rows do not "
                f"show that doing so is harmless. So a careful lie from there can {harm}"
            )

    def _rests_on_a_liar(self, hypothesis: int, learnt: Tensor) -> bool:
        """Whether the accused know far more than some panel, given what each has `learnt`.

        Overruling them then looks cheap only while the parties outside it stay honest.
        """
        members, accused = self.panels.members, self.panels.accused[hypothesis]
        for panel in self.panels.free[hypothesis].nonzero()[:, 0]:
            within = ~(members & ~(members[panel] | accused)).any(1)
            if learnt[within].max() - learnt[panel] > learnt.max() / 2:
                return True
        return False


def _nearest(support: Tensor, enforced: Tensor, decided: Tensor) -> Tensor:
    """Return a verdict of the hypothesis that comes nearest to holding, if the head is far off.

    Otherwise a liar could have any class it likes on the rows where honest panels differ.
    """
    of_head = support.amax(1).gather(1, decided[:, None])
    best, classes = support.where(enforced[:, None], -torch.inf).max(2)
    chosen = (best == best.amax(1, keepdim=True)) & (best > of_head + math.log(_FAR_OFF))
    return classes.where(chosen, ABSTAIN)


def _just_winning(scores: Tensor, classes: Tensor, task: Task) -> Tensor:
    """Raise each row's class just above the others, keeping the rows in the head's order."""
    scores = scores.log_softmax(1).clamp_min(-1e3)
    shifted = task.shift(scores)
    behind = shifted.amax(1, keepdim=True) - shifted.gather(1, classes[:, None])
    return scores.scatter_add(1, classes[:, None], behind + 0.01 + 0.01 / (1 + behind))
