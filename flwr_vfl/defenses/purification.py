"""RVFR's Stages 2 and 3 as the default defence runs them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flwr_vfl.defenses.checkability import find_uncheckable
from flwr_vfl.defenses.fitted import FittedHook
from flwr_vfl.hooks.server import Blocks, HookContext, join, split_like
from flwr_vfl.models.heads import feature_scale
from flwr_vfl.recovery.blocks import expand_mask
from flwr_vfl.recovery.envelope import Envelope
from flwr_vfl.recovery.search import SearchPurifier

_FALSE_ALARMS = 0.02
_PRACTICE_SHARE = 0.2
_CRUDE_FACTOR, _MOST_MISSED = 100, 0.1


class _Limits(nn.Module):
    """What each party is held to.

    Attributes
    ----------
    checkable : Tensor
        ``[M]``, true for the parties that the others can check.
    gains : Tensor
        ``[D]``, the factors that turn standardised embeddings into the head's features.
    """

    checkable: Tensor
    gains: Tensor

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.envelope = Envelope(widths)
        self.register_buffer("checkable", torch.zeros(len(widths), dtype=torch.bool))
        self.register_buffer("gains", torch.ones(sum(widths)))


class SearchPurification(FittedHook):
    """Drop the blocks that the evidence speaks against, and fill in all that are not there.

    Any untrusted block is dropped outside its party's `Envelope`. A party that the others can
    check is also bounded, and dropped where they contradict it whichever of them may be lying.

    Parameters
    ----------
    liars : int
        The most blocks to drop from a row on the other parties' word.
    """

    def __init__(self, liars: int = 1) -> None:
        super().__init__()
        self.liars = liars

    def build(self, widths: Sequence[int], suspect: Sequence[bool], outputs: int) -> nn.Module:
        """Create the purifier."""
        self.purifier = SearchPurifier(widths, suspect, self.liars, not self.is_format_1)
        self._suspect = torch.tensor(suspect)
        if not self.is_format_1:
            self.limits = self.purifier.limits = _Limits(widths)
        return self.purifier

    @torch.no_grad()
    def fit(self, embeddings: Blocks, context: HookContext) -> None:
        """Fit on the training rows. The validation rows set the thresholds and who is checked."""
        joined, strata = self.begin_fit(embeddings, context)
        bounded, exact, mask = self._views(joined, context.mask)
        self.purifier.fit(
            bounded,
            exact,
            mask,
            held_out=context.is_validation,
            strata=strata,
            false_alarms=_FALSE_ALARMS,
            generator=context.generator,
        )
        self.purifier.requires_grad_(False)
        train, widths = ~context.is_validation, self.purifier.widths
        self.limits.envelope.fit(joined[train], mask[train])
        blocks = zip(joined[train].split(widths, 1), mask[train].T, strict=True)
        scales = [feature_scale(block[held], context.task) for block, held in blocks]
        gains = self.scaler.spread / torch.cat(scales)
        with torch.enable_grad():
            reasons = find_uncheckable(self.purifier, bounded, exact, gains, context)
        if not self.liars:
            untrusted = (party for party in context.parties if party not in context.trusted)
            reasons = dict.fromkeys(untrusted, "liars is 0")
        context.findings["not_checked"] = reasons
        context.notes += self._too_wide(joined[context.is_validation], context)
        checkable = self._suspect & torch.tensor([p not in reasons for p in context.parties])
        self.limits.checkable.copy_(checkable)
        if context.task.kind != "binary":
            # Poisoned rows could inflate the plain scale of a block that is bounded anyway.
            gains = gains.masked_fill(expand_mask(self.limits.checkable, widths), 1)
        self.limits.gains.copy_(gains)

    def _too_wide(self, held_out: Tensor, context: HookContext) -> list[str]:
        """Return a warning for each party whose envelope would let a crude lie pass."""
        held = context.mask[context.is_validation] & self._suspect.to(context.device)
        missed = ((self.limits.envelope(_CRUDE_FACTOR * held_out) <= 1) & held).sum(0) / held.sum(0)
        return [
            f"Warning: some of the training embeddings of '{party}' are so large that a lie of "
            f"{_CRUDE_FACTOR} times the usual size would pass on {share:.0%} of its rows. Ask it "
            "to check its data for extreme values, and train again."
            for party, share in zip(context.parties, missed.tolist(), strict=True)
            if share > _MOST_MISSED and party in context.findings["not_checked"]
        ]

    def before_head(self, embeddings: Blocks, context: HookContext) -> Blocks:
        """Return the purified features, and name the parties whose blocks were dropped."""
        joined = join(embeddings)
        bounded, exact, mask = self._views(joined, context.mask)
        if context.correct:
            dropped = self._find(joined, bounded, exact, mask)
            context.mask, context.suspects = mask & ~dropped, context.suspects | dropped
        kept = context.mask & ~_practice(context) if context.phase == "fit" else context.mask
        features = self.purifier.fill(bounded, kept)
        if not self.is_format_1:
            unbounded = kept & ~self.limits.checkable if context.correct else kept
            features = exact.where(expand_mask(unbounded, self.purifier.widths), features)
            features = features * self.limits.gains
        return split_like(features, embeddings)

    def evidence(self, embeddings: Blocks, mask: Tensor) -> Tensor:
        """Return the evidence ``[rows, parties]`` against each block. Above 1 is an alarm."""
        joined = join(embeddings)
        views = self._views(joined, mask)
        if self.is_format_1:
            return self.purifier.evidence(*views)
        evidence: Tensor = self.limits.envelope(joined) * mask
        if self.limits.checkable.any():
            contradiction = self.purifier.corroborated_evidence(*views) * self.limits.checkable
            evidence = torch.maximum(evidence, contradiction)
        return evidence

    @torch.no_grad()
    def _find(self, joined: Tensor, bounded: Tensor, exact: Tensor, mask: Tensor) -> Tensor:
        """Return ``[rows, parties]``, true for the blocks to drop."""
        if self.is_format_1:
            return self._search(joined, bounded, exact, mask)
        outside: Tensor = mask & self._suspect.to(mask.device) & (self.limits.envelope(joined) > 1)
        if not self.limits.checkable.any():
            return outside
        bounded, exact, mask = self._views(joined, mask & ~outside)
        # The search may blame any untrusted party, or a liar that nobody can check would shift
        # the blame to one that they can.
        found = self._search(joined, bounded, exact, mask) & self.limits.checkable
        rows = found.any(1)
        found[rows] &= (
            self.purifier.corroborated_evidence(bounded[rows], exact[rows], mask[rows]) > 1
        )
        return outside | found

    def _search(self, joined: Tensor, bounded: Tensor, exact: Tensor, mask: Tensor) -> Tensor:
        # Nothing can predict a row's only block, so only its size speaks against it.
        doubtful = (mask.sum(1, keepdim=True) > 1) | ~self.scaler.within_radius(joined)
        return self.purifier.find(bounded, exact, mask) & doubtful

    def _views(self, joined: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        self.place(joined)
        return self.scaler(joined, mask), self.scaler.standardise(joined, mask), mask


def _practice(context: HookContext) -> Tensor:
    """Choose a block to fill in on some training rows, so that the head learns to do without."""
    rows, parties = context.mask.shape
    chosen = torch.randint(parties, (rows, 1), generator=context.generator) == torch.arange(parties)
    chosen &= torch.rand(rows, 1, generator=context.generator) < _PRACTICE_SHARE
    spare = (context.mask.sum(1) > 1) & ~context.is_validation
    return chosen.to(context.device) & spare[:, None]
