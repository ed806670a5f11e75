"""RVFR's Stage 3 (Eq. 12 to 14 of the paper): remove what lies off the learned subspace."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from flwr_vfl.defenses.arguments import Liars, checked
from flwr_vfl.defenses.limits import PartyLimits
from flwr_vfl.defenses.numerical.blocks import expand_mask
from flwr_vfl.defenses.numerical.descent import purify
from flwr_vfl.defenses.numerical.search import BlockSearch
from flwr_vfl.defenses.recovery import AutoencoderRecovery
from flwr_vfl.errors import InputError
from flwr_vfl.hooks.pipeline import missing_stage
from flwr_vfl.hooks.server import Blocks, Hook, HookContext, join, split_like, widths_of

_HIDDEN_SHARE = 0.2


@checked
class Purification(Hook):
    """Replace anomalous blocks, using an earlier `AutoencoderRecovery`.

    Parameters
    ----------
    liars : int
        For the search, the most blocks to drop from a row on the other parties' evidence.
    method : str
        ``"search"`` solves Eq. 13, after the ``"masked"`` recovery. It drops any untrusted block
        that lies far outside its party's training embeddings. A party that the others can check is
        also bounded, and dropped where they contradict it whichever of them may be lying.
        ``"descent"`` is the paper's gradient descent on Eq. 14, after the other two recoveries.
    steps : int, optional
        The steps of descent. The paper takes 2. By default it runs to convergence.
    """

    liars: Liars = 1
    method: Literal["search", "descent"] = "search"
    steps: PositiveInt | None = None

    def __post_init__(self) -> None:
        self.limits: PartyLimits | None = None

    @property
    def corrects(self) -> bool:  # type: ignore[override]
        """Whether it can leave its corrections out. Descent changes every row."""
        return self.method == "search"

    def requires(self) -> Sequence[Hook]:
        """Return the recovery that this method works on."""
        return [AutoencoderRecovery("masked" if self.method == "search" else "robust")]

    @torch.no_grad()
    def fit(self, embeddings: Blocks, context: HookContext) -> None:
        """Learn each party's envelope, and on the validation rows who can be checked."""
        recovery = self._recovery(context)
        if self.method == "search":
            joined = join(embeddings)
            self.limits = PartyLimits(widths_of(embeddings)).to(joined)
            self.limits.fit(joined, recovery, self._search(recovery), context)

    def before_head(self, embeddings: Blocks, context: HookContext) -> Blocks:
        """Return standardised, purified features. The search names the parties that it drops."""
        recovery, joined, mask = self._recovery(context), join(embeddings), context.mask
        bounded, exact = recovery.standardise(joined, mask)
        if self.method == "descent":
            start, recovery.low_rank = recovery.low_rank, None
            widths, autoencoder = widths_of(embeddings), recovery.autoencoder
            purified = purify(autoencoder, exact, widths, mask, steps=self.steps, start=start)
            return split_like(purified, embeddings)
        if context.correct:
            context.drop(self._find(recovery, joined, mask))
        kept = context.mask & ~_hide_at_random(context) if context.phase == "fit" else context.mask
        features = self._restore(recovery.subspace.fill(bounded, kept), exact, kept, context)
        return split_like(features, embeddings)

    def evidence(self, embeddings: Blocks, context: HookContext) -> Tensor:
        """Return the search's evidence ``[rows, parties]`` against each block. Above 1 is an alarm.

        The recovery must have run on `context`.
        """
        recovery, joined, mask = self._recovery(context), join(embeddings), context.available
        views, limits = recovery.standardise(joined, mask), self._limits(joined)
        evidence: Tensor = limits.envelope(joined) * mask
        if limits.checkable.any():
            contradiction = self._search(recovery).corroborated_evidence(*views, mask)
            evidence = torch.maximum(evidence, contradiction * limits.checkable)
        return evidence

    def state_dict(self) -> dict[str, Tensor]:
        """Return each party's limits."""
        if self.limits is None:
            return {}
        return {"widths": torch.tensor(self.limits.widths), **self.limits.state_dict()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""
        weights = dict(state)
        self.limits = PartyLimits(weights.pop("widths").tolist())
        self.limits.load_state_dict(weights, assign=True)

    def _recovery(self, context: HookContext) -> AutoencoderRecovery:
        recovery = context.stages.get(AutoencoderRecovery.__name__)
        if not isinstance(recovery, AutoencoderRecovery) or (
            (recovery.method == "masked") != (self.method == "search")
        ):
            raise missing_stage(self, self.requires()[0])
        return recovery

    def _limits(self, like: Tensor) -> PartyLimits:
        if self.limits is None:
            raise InputError("Purification is not fitted. Call its fit first.")
        return self.limits.to(like)

    def _restore(self, filled: Tensor, exact: Tensor, kept: Tensor, context: HookContext) -> Tensor:
        """Return the head's features, in which a party that nobody can check is not bounded."""
        limits = self._limits(exact)
        unbounded = kept & ~limits.checkable if context.correct else kept
        return exact.where(expand_mask(unbounded, limits.widths), filled) * limits.gains

    def _search(self, recovery: AutoencoderRecovery) -> BlockSearch:
        return BlockSearch(recovery.subspace, recovery.suspect.tolist(), self.liars)

    @torch.no_grad()
    def _find(self, recovery: AutoencoderRecovery, joined: Tensor, mask: Tensor) -> Tensor:
        """Return ``[rows, parties]``, true for the blocks to drop."""
        limits = self._limits(joined)
        outside = mask & recovery.suspect.to(mask.device) & limits.envelope.outside(joined)
        if not limits.checkable.any():
            return outside
        mask = mask & ~outside
        # The search may blame any untrusted party. If it could blame only those that can be
        # checked, a lie by one of the others would be blamed on them.
        found = self._contradicted(recovery, joined, mask) & limits.checkable
        rows = found.any(1)
        views = recovery.standardise(joined[rows], mask[rows])
        found[rows] &= self._search(recovery).corroborated_evidence(*views, mask[rows]) > 1
        return outside | found

    def _contradicted(self, recovery: AutoencoderRecovery, joined: Tensor, mask: Tensor) -> Tensor:
        """Return ``[rows, parties]``, true for the blocks that the search of Eq. 13 leaves out."""
        # Nothing can predict a row's only block, so only its size can be tested.
        doubtful = (mask.sum(1, keepdim=True) > 1) | ~recovery.scaler.within_radius(joined)
        return self._search(recovery).find(*recovery.standardise(joined, mask), mask) & doubtful


def _hide_at_random(context: HookContext) -> Tensor:
    """Choose a block to fill in on some training rows, so that the head learns to do without."""
    rows, parties = context.mask.shape
    chosen = torch.randint(parties, (rows, 1), generator=context.generator) == torch.arange(parties)
    chosen &= torch.rand(rows, 1, generator=context.generator) < _HIDDEN_SHARE
    spare = (context.mask.sum(1) > 1) & ~context.is_validation
    return chosen.to(context.device) & spare[:, None]
