"""How a model that was trained in stored format 1 purifies, so that it predicts as it did."""

from typing import cast

import torch
from torch import Tensor

from flwr_vfl.defenses.purification import Purification
from flwr_vfl.defenses.recovery import AutoencoderRecovery
from flwr_vfl.hooks.server import Blocks, Hook, HookContext, join


class Format1Purification(Purification):
    """Has no range check, bounds every block, and drops whatever the search finds."""

    @classmethod
    def replacing(cls, hook: Hook) -> Hook:
        """Return what stands for `hook` in such a model's defence."""
        is_search = isinstance(hook, Purification) and hook.method == "search"
        return cls(cast(Purification, hook).liars) if is_search else hook

    def fit(self, embeddings: Blocks, context: HookContext) -> None:
        """Learn nothing: the recovery has all that this needs."""

    def evidence(self, embeddings: Blocks, context: HookContext) -> Tensor:
        """Return the search's evidence ``[rows, parties]`` against each block."""
        recovery, mask = self._recovery(context), context.available
        return recovery.subspace.evidence(*recovery.standardise(join(embeddings), mask), mask)

    def _recovery(self, context: HookContext) -> AutoencoderRecovery:
        recovery = super()._recovery(context)
        if len(context.parties) == 2:
            recovery.subspace.alarms.absence_margin = 1.0
        return recovery

    def _restore(self, filled: Tensor, exact: Tensor, kept: Tensor, context: HookContext) -> Tensor:
        return filled

    @torch.no_grad()
    def _find(self, recovery: AutoencoderRecovery, joined: Tensor, mask: Tensor) -> Tensor:
        return self._contradicted(recovery, joined, mask)
