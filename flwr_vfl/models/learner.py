"""Train one bottom from the gradients of its embeddings, under either schedule."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from flwr_vfl.models.passes import (
    batch_size_for,
    draw_batches,
    forward_frozen,
    forward_training,
    set_learning_rate,
)
from flwr_vfl.randomness import derive_generator, derive_seed, seeded

_MIN_LOCAL_STEPS = 100
_MOST_LOCAL_ROWS = 250_000
_LONGEST_STEP = 4.0
_WIDEST_WHITENED = 256


@dataclass
class Learner:
    """A bottom and its optimiser.

    Every random draw depends on `key` and the weights' version alone, so repeating a step from
    the same state gives the same result, in any process.

    Attributes
    ----------
    penalty : callable, optional
        Maps a batch's inputs and embeddings to a term that is added to the local loss.
    stride : float
        The least that ``std(h)`` counts as in `follow`. Untrained embeddings hardly vary, and
        steps in proportion to them would take several more rounds.
    """

    module: nn.Module
    optimizer: torch.optim.Optimizer
    key: bytes
    penalty: Callable[[Tensor, Tensor], Tensor] | None = None
    stride: float = 0.25

    def follow(
        self,
        inputs: Tensor,
        gradient: Tensor,
        version: int,
        rate: float,
        embeddings: Tensor | None = None,
    ) -> None:
        """Take the epoch schedule's local steps towards ``h - std(h) * whitened(g)``.

        A gradient that is too wide to whiten cheaply is only scaled.

        Parameters
        ----------
        inputs, gradient : Tensor
            All training rows, and the loss's gradient ``[rows, width]`` for their embeddings.
        rate : float
            The share of the learning rate to start at. It falls to zero over the steps, so that
            the embeddings sent next carry little of the last batches' noise.
        embeddings : Tensor, optional
            The bottom's present embeddings of `inputs`, if known. That saves a pass.
        """
        order = derive_generator(self.key, "order", version)
        if len(inputs) > _MOST_LOCAL_ROWS:
            # A new sample each round bounds the time that a round takes.
            sample = torch.randperm(len(inputs), generator=order)[:_MOST_LOCAL_ROWS]
            inputs, gradient = inputs[sample], gradient[sample]
            embeddings = None if embeddings is None else embeddings[sample]
        size = gradient.double().square().mean().sqrt()
        if size == 0:
            return
        if embeddings is None:
            embeddings = forward_frozen(self.module, inputs)
        spread = embeddings.var(0, correction=0).mean().sqrt().clamp_min(self.stride)
        steps = (gradient / size).to(embeddings.dtype)
        if steps.shape[1] <= _WIDEST_WHITENED:
            # The plain gradient is mostly about the few classes that are already told apart.
            steps = _whitened(steps)
        # Once most rows are fitted, the few that are not would get steps of many deviations.
        lengths = steps.square().mean(1, keepdim=True).sqrt()
        targets = embeddings - spread * steps * (_LONGEST_STEP / lengths).clamp(max=1)
        rows = len(inputs)
        batches = draw_batches(rows, batch_size_for(rows), order, at_least=_MIN_LOCAL_STEPS)
        with seeded(derive_seed(self.key, "dropout", version), inputs.device):
            for done, batch in enumerate(batches):
                set_learning_rate(self.optimizer, rate * (1 - done / len(batches)))
                batch = batch.to(inputs.device)
                chosen = inputs.index_select(0, batch)
                outputs = forward_training(self.module, chosen)
                loss = nn.functional.mse_loss(outputs, targets.index_select(0, batch))
                if self.penalty:
                    # The regression loss grows with the spread, and the penalty must keep pace.
                    loss = loss + spread**2 * self.penalty(chosen, outputs)
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()

    def forward(self, inputs: Tensor, version: int) -> Tensor:
        """Run the batch schedule's forward pass. The same version draws the same dropout."""
        with seeded(derive_seed(self.key, "dropout", version), inputs.device):
            return forward_training(self.module, inputs)

    def backward(self, inputs: Tensor, outputs: Tensor, gradient: Tensor) -> None:
        """Take one step of exact split learning through the `outputs` that `forward` gave."""
        self.optimizer.zero_grad()
        if self.penalty:
            ((outputs * gradient).sum() + self.penalty(inputs, outputs)).backward()
        else:
            outputs.backward(gradient)
        self.optimizer.step()


def _whitened(steps: Tensor) -> Tensor:
    """Return `steps` with every direction they use equally strong, and a mean square of one."""
    variances, axes = torch.linalg.eigh((steps.T @ steps).double() / len(steps))
    # Directions that hold only rounding error must stay weak.
    gains = (variances + 0.01 * variances.mean()).rsqrt()
    white: Tensor = steps @ (axes * gains @ axes.T).to(steps.dtype)
    return white / white.square().mean().sqrt()
