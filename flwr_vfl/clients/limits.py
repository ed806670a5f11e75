"""Release limits: clipping, and noise that asking again does not renew."""

from dataclasses import dataclass

from torch import Tensor, nn

from flwr_vfl.hooks.party import PartyContext, PartyHook
from flwr_vfl.privacy.noise import clip_norm, keyed_noise


class NormClip(nn.Module):
    """Clipping as the bottom's last layer, so that it learns to use the room it has."""

    def __init__(self, bound: float) -> None:
        super().__init__()
        self.bound = bound

    def forward(self, embeddings: Tensor) -> Tensor:
        """Shorten each row of ``[rows, width]`` to the bound."""
        return clip_norm(embeddings, self.bound)


@dataclass
class ReleaseLimit(PartyHook):
    """Clip each embedding, then add Gaussian noise keyed by the row and by `version`."""

    clip: float
    noise: float
    key: bytes
    version: str

    def on_release(self, embeddings: Tensor, context: PartyContext) -> Tensor:
        """Return what may leave."""
        # A label holder that drives the weights to NaN must not see which rows overflow.
        embeddings = clip_norm(embeddings.nan_to_num(0.0, 0.0, 0.0), self.clip)
        if not self.noise or not len(embeddings):
            return embeddings
        width = embeddings.shape[1]
        draws = keyed_noise(self.key, context.ids, context.inputs, self.version, width)
        return embeddings + self.noise * draws.to(embeddings)
