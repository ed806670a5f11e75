"""A label holder that makes one training's scores a code for a party's rows."""

import numpy as np
import torch
from torch import Tensor

from flwr_vfl.hooks.server import Blocks, Hook, HookContext

_SHARES = np.linspace(0, 1, 9)


class Spell(Hook):
    """Send, as the one-shot gradient, a code that spreads rows evenly over the party's levels.

    The code is some principal components of the inputs' ranks. Ranks fill the levels evenly, and a
    sum of one curve for each input is what the default learner fits most exactly. The job must be a
    regression with one target for each of the `components`.

    Parameters
    ----------
    party : str
        The victim.
    known_rows : Tensor
        ``[n, ...]``, the party's inputs for the training rows that the label holder knows.
    places : Tensor
        ``[n]``, their positions among the training rows. The others get a gradient of zero.
    components : range
        Which principal components to ask for.
    """

    def __init__(
        self, *, party: str, known_rows: Tensor, places: Tensor, components: range
    ) -> None:
        self._party, self._known, self._places = party, known_rows, places
        self._quantiles = np.quantile(known_rows.flatten(1).numpy(), _SHARES, axis=0).T
        ranks = self._ranks(known_rows)
        self._centre = ranks.mean(0)
        axes = torch.linalg.svd(ranks - self._centre, full_matrices=False)[2]
        self._axes = axes[torch.tensor(components) % len(axes)].T
        self._axes /= 2 * ((ranks - self._centre) @ self._axes).abs().max().clamp_min(1e-30)

    def code(self, rows: Tensor) -> Tensor:
        """Return the scores ``[rows, components]`` that `rows` are meant to get, about ±½."""
        return torch.matmul(self._ranks(rows) - self._centre, self._axes)

    def on_gradients(self, gradients: Blocks, context: HookContext) -> Blocks:
        """Return the gradient that leads to the code, in place of the party's own."""
        if self._party not in gradients:
            return gradients
        false = torch.zeros_like(gradients[self._party])
        false[self._places] = -self.code(self._known).to(false)
        return gradients | {self._party: false}

    def _ranks(self, rows: Tensor) -> Tensor:
        """Return each input's rank among the known rows, from 0 to 1, as a curve of a few knots."""
        ranks = []
        for values, quantiles in zip(rows.flatten(1).numpy().T, self._quantiles, strict=True):
            knots, tied = np.unique(quantiles, return_inverse=True)
            ranks.append(np.interp(values, knots, np.bincount(tied, _SHARES) / np.bincount(tied)))
        return torch.from_numpy(np.stack(ranks, 1)).to(rows)
