"""Overrule the final head where the parties that could all be honest agree against it."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from flwr_vfl.models.heads import draw_seed, fit_head, mlp_head
from flwr_vfl.models.task import Task
from flwr_vfl.randomness import derive_generator, seeded
from flwr_vfl.recovery.blocks import expand_mask
from flwr_vfl.recovery.consensus import ABSTAIN, Panels
from flwr_vfl.recovery.scaling import ENOUGH_FOR_A_STRATUM, is_rare, quantile
from flwr_vfl.strategies.defenses.fitted import FittedHook
from flwr_vfl.strategies.hooks import Blocks, HookContext, join

_MOST_ROWS = 100_000
_TOLERATED_COST = 0.01
_TOLERATED_MISTAKES = 0.025
_COVERAGE = 0.99
_FAR_OFF = 5.0


class _PanelHeads(nn.Module):
    enforced: Tensor
    slack: Tensor

    def __init__(self, panels: Panels, widths: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.columns = expand_mask(panels.members, widths)
        self.heads = nn.ModuleList(mlp_head(int(own.sum()), outputs) for own in self.columns)
        self.register_buffer("enforced", torch.zeros(len(panels.accused), dtype=torch.bool))
        self.register_buffer("slack", torch.zeros(len(panels.accused), outputs))


class Consensus(FittedHook):
    """Bound the liars' influence by a rule that nothing they send in training can loosen.

    `flwr_vfl.recovery.consensus` has the rule and its proof. A class that holds under some
    hypothesis is the prediction, and otherwise the head decides, unless among many classes it is
    far from every hypothesis. A value is kept within the range that each hypothesis's panels give,
    widened until it covers 99% of the validation targets.

    Parameters
    ----------
    overrule : str
        Where one party carries the signal, the others agree on the majority class, and overruling
        it ruins the model. So ``"auto"`` enforces only hypotheses that are right on the validation
        rows. Certified predictions enforce all.
    """

    def __init__(
        self, liars: int = 1, overrule: Literal["auto", "always", "never"] = "auto"
    ) -> None:
        super().__init__()
        self.liars, self.overrule = liars, overrule

    def build(self, widths: Sequence[int], suspect: Sequence[bool], outputs: int) -> nn.Module:
        """Create a head per panel."""
        self.panels = Panels(suspect, self.liars)
        self._own = _PanelHeads(self.panels, widths, outputs)
        return self._own

    def fit(self, embeddings: Blocks, context: HookContext) -> None:
        """Fit each panel's head on what its own members sent, and on nothing else."""
        joined, _ = self.begin_fit(context.received, context)
        mask, targets = context.received_mask, context.targets
        assert targets is not None
        # Not a draw: how many came before it depends on which rows a liar claims to hold.
        key = context.generator.initial_seed().to_bytes(8)
        features = self.scaler(joined, mask)
        for index, members in enumerate(self.panels.members):
            generator = derive_generator(key, index)
            held, columns = mask[:, members].any(1), self._own.columns[index]
            parts = []
            for part in (~context.is_validation, context.is_validation):
                rows = (held & part).nonzero()[:, 0]
                rows = rows[torch.randperm(len(rows), generator=generator)[:_MOST_ROWS]]
                parts.append((features[rows][:, columns], targets[rows]))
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
        if not len(self.panels):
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
                    "can steer predictions, and 0% of them can be certified."
                )
            return scores
        panels = self.panel_scores(context.received, context.received_mask)
        if context.task.is_regression:
            return self._confine(scores, panels, context)
        return self._overrule(scores, panels, context)

    def _heard(self, context: HookContext) -> Tensor:
        # Only a block's own size may silence it. If others could, a liar could silence the honest.
        return context.received_mask & self.scaler.within_radius(join(context.received))

    def _overrule(self, scores: Tensor, panels: Tensor, context: HookContext) -> Tensor:
        task, mask = context.task, context.received_mask
        votes = task.decide(panels.flatten(0, 1)).view(panels.shape[:2])
        heard, decided = self._heard(context), task.decide(scores)
        verdicts = self.panels.verdicts(votes, heard)
        if context.phase == "calibrate":
            self._choose_hypotheses(verdicts, decided, context)
        if context.certify:
            context.certified = self.panels.certified(verdicts, mask)
        else:
            verdicts = verdicts.where(self._own.enforced, ABSTAIN)
        if task.kind == "multiclass":
            undecided = (verdicts == ABSTAIN).all(1, keepdim=True)
            # Liars can make the purifier drop the honest. Its word counts only where absences
            # have used up the allowance, so that a hypothesis may include a liar.
            whole = mask.all(1, keepdim=True)
            nearest = self._nearest(panels, heard & (context.mask | whole), decided)
            verdicts = torch.where(undecided, nearest, verdicts)
        verdict, hypothesis = verdicts.max(1)
        overruled = ((verdict != ABSTAIN) & (verdict != decided))[:, None]
        if self.panels.accused.sum(1).max() == self.liars:
            alone = (verdicts != ABSTAIN).sum(1, keepdim=True) == 1
            accused = self.panels.accused.to(mask.device)[hypothesis] & mask
            context.suspects = context.suspects | (accused & overruled & alone)
        return torch.where(overruled, _just_winning(scores, verdict.clamp_min(0), task), scores)

    def _nearest(self, panels: Tensor, heard: Tensor, decided: Tensor) -> Tensor:
        """Return a verdict of the hypothesis that comes nearest to holding, if the head is far off.

        Otherwise a liar could have any class it likes on the rows where honest panels differ.
        """
        support = self.panels.support(panels.detach().log_softmax(2), heard)
        of_head = support.amax(1).gather(1, decided[:, None])
        best, classes = support.where(self._own.enforced[:, None], -torch.inf).max(2)
        chosen = (best == best.amax(1, keepdim=True)) & (best > of_head + math.log(_FAR_OFF))
        return classes.where(chosen, ABSTAIN)

    def _choose_hypotheses(self, verdicts: Tensor, decided: Tensor, context: HookContext) -> None:
        targets = context.targets
        assert targets is not None
        # Classes weigh the same, or agreeing on the common class would always look harmless.
        counts = torch.bincount(targets, minlength=context.task.outputs)
        weights = 1 / counts.clamp_min(ENOUGH_FOR_A_STRATUM)[targets].double()
        weights /= weights.sum()
        holds, right = verdicts != ABSTAIN, verdicts == targets[:, None]
        mistakes = weights @ (holds & ~right).double()
        cost = weights @ (holds * ((decided == targets).double()[:, None] - right.double()))
        # The accused parties cannot change `mistakes`, so they cannot talk their way out of it.
        cheap = (mistakes <= _TOLERATED_MISTAKES) | (cost <= _TOLERATED_COST)
        price = f"would cost up to {100 * cost.max():.1f} points of balanced accuracy"
        if context.task.kind == "binary" and is_rare(counts).any():
            cheap = torch.zeros_like(cheap)
            price = "could hide the rare class, which has too few rows to tell"
        self._own.enforced.copy_((cheap | (self.overrule == "always")) & (self.overrule != "never"))
        exempt = self.panels.accused[~self._own.enforced.cpu()].any(0)
        names = [party for party, free in zip(context.parties, exempt, strict=True) if free]
        context.findings["not_overruled"] = names
        if names and self.overrule == "auto":
            context.notes.append(
                f"The other parties cannot stand in for {', '.join(names)}: letting them overrule "
                f"{price}. So a careful lie from there can change the predicted class, unless you "
                "predict with --certify. Any party's careful lie can move the probabilities."
            )

    def _confine(self, scores: Tensor, panels: Tensor, context: HookContext) -> Tensor:
        low, high = self.panels.ranges(panels, self._heard(context))
        if context.phase == "calibrate":
            assert context.targets is not None
            targets = context.targets[:, None]
            excess = torch.maximum(low - targets, targets - high).clamp_min(0).flatten(1)
            ranged = low.isfinite().flatten(1)
            slack = [
                quantile(column[known], _COVERAGE) if known.any() else column.new_tensor(torch.inf)
                for column, known in zip(excess.T, ranged.T, strict=True)
            ]
            self._own.slack.copy_(torch.stack(slack).view_as(self._own.slack))
            self._own.enforced.fill_(self.overrule != "never")
            room = (high - low + 2 * self._own.slack).nan_to_num(posinf=torch.nan).nanmedian(0)[0]
            if self.overrule != "never" and room.isfinite().any():
                context.notes.append(
                    "Without one of the parties, the others pin a value down only to a range "
                    f"{room.nan_to_num().max():.1f} standard deviations of the target wide. A "
                    "careful lie from that party can move the prediction within it."
                )
        if not self._own.enforced.any():
            return scores
        # Any two ranges share a panel's value, so together they always leave room.
        return scores.clamp((low - self._own.slack).amax(1), (high + self._own.slack).amin(1))


def _just_winning(scores: Tensor, classes: Tensor, task: Task) -> Tensor:
    """Raise each row's class just above the others, keeping the rows in the head's order."""
    scores = scores.log_softmax(1).clamp_min(-1e3)
    shifted = task.shift(scores)
    behind = shifted.amax(1, keepdim=True) - shifted.gather(1, classes[:, None])
    return scores.scatter_add(1, classes[:, None], behind + 0.01 + 0.01 / (1 + behind))
