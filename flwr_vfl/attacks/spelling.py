"""A label holder that makes one training's scores a code for a party's rows."""

import torch
from torch import Tensor

from flwr_vfl.hooks.server import Blocks, Hook, HookContext


class Spell(Hook):
    """Send, as the one-shot gradient, a code that spreads rows evenly over the party's levels.

    The job must be a regression with one target for each of the `components`. A single component
    becomes its rank among the known rows, so that all levels are equally full. Several keep their
    sizes, so that the party's own k-means cuts the rows into compact cells.

    Parameters
    ----------
    party : str
        The victim.
    known_rows : Tensor
        ``[n, ...]``, the party's inputs for the training rows that the label holder knows.
    places : Tensor
        ``[n]``, their positions among the training rows. The others get a gradient of zero.
    components : range
        Which principal components of the known rows to ask for.
    """

    def __init__(
        self, *, party: str, known_rows: Tensor, places: Tensor, components: range
    ) -> None:
        self._party, self._known, self._places = party, known_rows.flatten(1), places
        self._centre = self._known.mean(0)
        axes = torch.linalg.svd(self._known - self._centre, full_matrices=False)[2]
        self._axes = axes[torch.tensor(components) % len(axes)].T

    def code(self, rows: Tensor) -> Tensor:
        """Return the scores ``[rows, components]`` that `rows` are meant to get, within ±½."""
        known, wanted = ((x.flatten(1) - self._centre) @ self._axes for x in (self._known, rows))
        if known.shape[1] > 1:
            return wanted / (2 * known.abs().max().clamp_min(1e-30))
        return torch.searchsorted(known[:, 0].sort().values, wanted) / len(known) - 0.5

    def on_gradients(self, gradients: Blocks, context: HookContext) -> Blocks:
        """Return the gradient that leads to the code, in place of the party's own."""
        if self._party not in gradients:
            return gradients
        false = torch.zeros_like(gradients[self._party])
        false[self._places] = -self.code(self._known).to(false)
        return gradients | {self._party: false}
