"""RVFR's Stages 2 and 3 as published. They fall to a party that knows them; see the docs."""

from collections.abc import Sequence

from torch import Tensor, nn

from flwr_vfl.defenses.fitted import FittedHook
from flwr_vfl.hooks.server import Blocks, HookContext, join, split_like, widths_of
from flwr_vfl.recovery.autoencoder import Autoencoder, fit_robust_autoencoder
from flwr_vfl.recovery.descent import purify

_PAPER_STEPS = 2
_NARROW_CODE = 8


class DescentPurification(FittedHook):
    """The robust autoencoder of Eq. 9, then gradient descent on Eq. 12 and 14.

    Parameters
    ----------
    paper : bool
        Use appendix A.1's settings, with two steps of descent. Otherwise descend to convergence.
    """

    def __init__(self, paper: bool = False) -> None:
        super().__init__()
        self.paper = paper
        self._start: Tensor | None = None

    def build(self, widths: Sequence[int], suspect: Sequence[bool], outputs: int) -> nn.Module:
        """Create the autoencoder."""
        features = sum(widths)
        # The paper gives no width. A code with room to spare reproduces a forged block as it is,
        # so this one gets about the dimensions that the classes span.
        latent = max(2, min(features // 2, max(_NARROW_CODE, outputs - 1)))
        self.autoencoder = Autoencoder(features, 2 * features, latent)
        return self.autoencoder

    def fit(self, embeddings: Blocks, context: HookContext) -> None:
        """Fit Eq. 9 on the training rows. In the paper, their purification starts from its L."""
        joined, _ = self.begin_fit(embeddings, context)
        train = ~context.is_validation
        start = self.scaler.standardise(joined, context.mask)
        start[train] = fit_robust_autoencoder(
            self.autoencoder,
            start[train],
            widths_of(embeddings),
            context.mask[train],
            generator=context.generator,
            paper=self.paper,
        )
        self.autoencoder.requires_grad_(False)
        self._start = start if self.paper else None

    def before_head(self, embeddings: Blocks, context: HookContext) -> Blocks:
        """Return ``D(E(l))``."""
        joined = join(embeddings)
        self.place(joined)
        start, self._start = self._start, None
        purified = purify(
            self.autoencoder,
            self.scaler.standardise(joined, context.mask),
            widths_of(embeddings),
            context.mask,
            steps=_PAPER_STEPS if self.paper else None,
            start=start,
        )
        return split_like(purified, embeddings)
