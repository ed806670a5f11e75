"""RVFR's Stage 2 (Eq. 9 of the paper): learn the subspace that honest embeddings lie on."""

from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from flwr_vfl.defenses.arguments import checked
from flwr_vfl.defenses.fitted import FittedHook
from flwr_vfl.defenses.numerical.autoencoder import Autoencoder, fit_robust_autoencoder
from flwr_vfl.defenses.numerical.blocks import expand_mask
from flwr_vfl.defenses.numerical.subspace import MaskedSubspace
from flwr_vfl.hooks.server import Blocks, HookContext, join, split_like

_NARROW_CODE = 8
_PROJECTIONS = 10


@checked
class AutoencoderRecovery(FittedHook):
    """Fit an autoencoder on the parties' embeddings, and fill in absent blocks with it.

    Present blocks pass unchanged. A later `Purification` uses the same autoencoder to find lies.

    Parameters
    ----------
    method : str
        ``"masked"`` learns to predict hidden blocks from the rest. ``"robust"`` is Eq. 9, fitted to
        convergence, and ``"paper"`` is Eq. 9 with the settings of the paper's appendix A.1.
    false_alarms : float
        For ``"masked"``, the share of clean rows on which some block counts as off the subspace.

    Attributes
    ----------
    low_rank : Tensor or None
        For ``"paper"``, Eq. 9's L for the rows last fitted, where their purification starts.
    """

    method: Literal["masked", "robust", "paper"] = "masked"
    false_alarms: Annotated[float, Field(gt=0, lt=1)] = 0.02

    def __post_init__(self) -> None:
        super().__post_init__()
        self.low_rank: Tensor | None = None

    def build(self, widths: Sequence[int], suspect: Sequence[bool], outputs: int) -> nn.Module:
        """Create the autoencoder."""
        if self.method == "masked":
            self.subspace = MaskedSubspace(widths, suspect)
            return self.subspace
        features = sum(widths)
        # The paper gives no width. A code with room to spare reproduces a forged block as it is,
        # so this one gets about the dimensions that the classes span.
        latent = max(2, min(features // 2, max(_NARROW_CODE, outputs - 1)))
        self.autoencoder = Autoencoder(features, 2 * features, latent)
        return self.autoencoder

    def fit(self, embeddings: Blocks, context: HookContext) -> None:
        """Fit on the training rows. The validation rows set the thresholds."""
        mask, train = context.mask, ~context.is_validation
        joined, strata = self.begin_fit(embeddings, mask, context)
        bounded, exact = self.standardise(joined, mask)
        if self.method == "masked":
            self.subspace.fit(
                bounded,
                exact,
                mask,
                held_out=context.is_validation,
                strata=strata,
                false_alarms=self.false_alarms,
                generator=context.generator,
            )
        else:
            exact[train] = fit_robust_autoencoder(
                self.autoencoder,
                exact[train],
                self.scaler.widths,
                mask[train],
                generator=context.generator,
                paper=self.method == "paper",
            )
            self.low_rank = exact if self.method == "paper" else None
        self._modules.requires_grad_(False)

    def before_head(self, embeddings: Blocks, context: HookContext) -> Blocks:
        """Return the embeddings with every absent block predicted from the others."""
        joined = join(embeddings)
        self.place(joined)
        context.stages[AutoencoderRecovery.__name__] = self
        rows = (~context.mask.all(1)).nonzero()[:, 0]
        if not len(rows):
            return embeddings
        mask = context.mask[rows]
        filled, present = self.scaler(joined[rows], mask), expand_mask(mask, self.scaler.widths)
        if self.method == "masked":
            filled = self.subspace.fill(filled, mask)
        else:
            for _ in range(_PROJECTIONS):
                filled = filled.where(present, self.autoencoder(filled))
        filled = torch.where(
            present, joined[rows], self.scaler.centre + self.scaler.spread * filled
        )
        return split_like(joined.index_copy(0, rows, filled), embeddings)

    def standardise(self, joined: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``[rows, D]`` standardised, with the scaler's bound and without it."""
        self.place(joined)
        return self.scaler(joined, mask), self.scaler.standardise(joined, mask)
