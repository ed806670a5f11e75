"""A masked autoencoder, which predicts the hidden blocks from the visible ones in one pass."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from flwr_vfl.defenses.numerical.blocks import block_norms, expand_mask
from flwr_vfl.models.adam import LeanAdam

_BATCH = 256


class MaskedAutoencoder(nn.Module):
    """Four dense layers, the last linear and without bias as Theorems 3 and 4 require."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.widths = list(widths)
        features = sum(widths)
        hidden, latent = max(96, features), max(32, features // 4)
        self.encoder = nn.Sequential(
            nn.Linear(features + len(widths), hidden),
            nn.ReLU(inplace=True),
            nn.Linear(hidden, latent),
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent, hidden),
            nn.ReLU(inplace=True),
            nn.Linear(hidden, features, bias=False),
        )

    def forward(self, embeddings: Tensor, shown: Tensor) -> Tensor:
        """Reconstruct all of ``[n, D]`` from the blocks where `shown` ``[n, M]`` is true."""
        shown = shown.to(embeddings.dtype)
        inputs = torch.cat([embeddings * expand_mask(shown, self.widths), 1 - shown], dim=-1)
        reconstruction: Tensor = self.decoder(self.encoder(inputs))
        return reconstruction

    def fit(
        self,
        embeddings: Tensor,
        mask: Tensor,
        hide: Callable[[Tensor], Tensor],
        generator: torch.Generator,
        steps: int,
        learning_rate: float,
    ) -> None:
        """Learn to predict the present blocks that `hide` takes out of a batch's mask.

        The loss is Eq. 12's sum of unsquared block norms, so the gradient from a poisoned block is
        no larger than that from any other.
        """
        optimizer = LeanAdam(self.parameters(), learning_rate)
        with torch.enable_grad():
            for step in range(steps):
                optimizer.param_groups[0]["lr"] = learning_rate * (1 - step / steps)
                rows = torch.randint(len(embeddings), (_BATCH,), generator=generator)
                batch, present = embeddings[rows], mask[rows]
                shown = hide(present)
                errors = block_norms(batch - self(batch, shown), self.widths)
                optimizer.zero_grad()
                (errors * (present & ~shown)).mean().backward()
                optimizer.step()
