"""A label holder that knows some of a party's rows, and trains it to spell out the others."""

import torch
from torch import Tensor

from flwr_vfl.hooks.server import Blocks, Hook, HookContext


class Steer(Hook):
    """Push the embeddings of known rows towards their principal components, a few each round.

    The label holder chooses the split. It makes the rows it knows the training rows, and its
    victims the validation rows, which are released again in every round of the epoch schedule.
    `KnownPairs` then decodes that record. A narrow, noisy embedding only slows this down. It runs
    on the strategy's device.

    Parameters
    ----------
    party : str
        The victim.
    known_rows : Tensor
        ``[n, ...]``, the party's inputs for the job's training rows, in the order of their ids.
    """

    def __init__(self, *, party: str, known_rows: Tensor) -> None:
        rows = known_rows.flatten(1)
        components, sizes, _ = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)
        self._party, self._sent = party, 0
        self._components = components[:, sizes >= 0.05 * sizes[0]]

    def on_gradients(self, gradients: Blocks, context: HookContext) -> Blocks:
        """Return the next components in place of the party's gradient."""
        if self._party not in gradients:
            return gradients
        real = gradients[self._party]
        chosen = (self._sent + torch.arange(real.shape[1])) % self._components.shape[1]
        self._sent += len(chosen)
        return gradients | {self._party: -self._components[:, chosen].to(real)}
