"""Train one bottom from the gradients of its embeddings, under either schedule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from flwr_vfl.learners.learner import Learner
from flwr_vfl.learners.ridge import ridge_predictions
from flwr_vfl.models.passes import (
    batch_size_for,
    draw_batches,
    forward_frozen,
    forward_training,
    load_training_state,
    set_learning_rate,
    training_state,
)
from flwr_vfl.privacy.orthogonal import fold_rotations
from flwr_vfl.randomness import derive_generator, derive_seed, seeded
from flwr_vfl.store.storage import nest

_MIN_LOCAL_STEPS = 100
_MOST_LOCAL_ROWS = 250_000
_FEWEST_TO_FOLD = 5000
_LONGEST_STEP = 4.0
_WIDEST_WHITENED = 256
_FEWEST_TO_HOLD_OUT = 20
_MOST_HELD_OUT = 2000
_MEMORISED_SHARE = 0.05
_LINEAR_GAIN = 3.0
# As shares of the embeddings' spread.
_NEGLIGIBLE_STEP, _SHORT_MOVE = 0.05, 0.25
_FEWEST_TO_THIN, _FEWEST_THINNED, _LEAST_CHANCE = 25_000, 10_000, 0.2


@dataclass
class BottomLearner(Learner):
    """A torch bottom and its optimiser.

    Attributes
    ----------
    build_optimizer : callable
        Called at the first step, because a process's first optimiser costs seconds of imports.
    penalty : callable, optional
        Maps a batch's inputs and embeddings to a term that is added to the local loss.
    min_spread : float
        The least that ``std(h)`` counts as in `follow`. Untrained embeddings hardly vary, and
        steps in proportion to them would take several more rounds.
    regularised : bool
        Whether the bottom was found to memorise its rows; see `follow`.
    """

    module: nn.Module
    build_optimizer: Callable[[nn.Module], torch.optim.Optimizer]
    key: bytes
    penalty: Callable[[Tensor, Tensor], Tensor] | None = None
    min_spread: float = 0.25
    regularised: bool = False

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        """The bottom's optimiser."""
        return self.build_optimizer(self.module)

    def embed(self, inputs: Tensor, *, is_training: bool = False) -> Tensor:
        """Return the embeddings from an evaluation pass."""
        is_large = is_training and len(inputs) >= _FEWEST_TO_FOLD
        return forward_frozen(
            fold_rotations(self.module.eval()) if is_large else self.module, inputs
        )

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

        The first round tries the steps with some rows held out. If those show that the bottom
        memorises, it follows only the part of the gradient that a ridge regression explains. It
        then repeats the trial each round, and takes free steps when they beat the ridge. If they
        do not, and the ridge explains next to nothing, the bottom stays as it is.

        Of many rows, those that the head already fits are thinned out; see `_thinned`.

        The learning rate falls to zero over the steps, so that the embeddings sent next carry
        little of the last batches' noise.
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
            embeddings = self.embed(inputs, is_training=True)
        spread = embeddings.var(0, correction=0).mean().sqrt().clamp_min(self.min_spread)
        plain = (gradient / size).to(embeddings.dtype)
        # The plain gradient is mostly about the few classes that are already told apart.
        moves = -spread * _bounded(
            _whitened(plain) if plain.shape[1] <= _WIDEST_WHITENED else plain
        )

        def fit(batches: list[Tensor], moves: Tensor) -> None:
            self._regress(inputs, embeddings + moves, batches, version, rate, spread)

        if len(inputs) >= _FEWEST_TO_HOLD_OUT and (self.regularised or not version):
            before, trial = self.state(), derive_generator(self.key, "held out", version)
            count = min(_MOST_HELD_OUT, len(inputs) // 5)
            held_out, trained = torch.randperm(len(inputs), generator=trial).tensor_split([count])
            fit(_batches(trained, trial, _MIN_LOCAL_STEPS), moves)
            overfits = self._overfits(inputs, embeddings, moves, trained, held_out)
            if not overfits and count == _MOST_HELD_OUT:
                return  # So few rows were held out that they are not worth a second fit.
            self.load_state(before)
            if overfits:
                self.regularised = True
                moves = _linear_part(inputs, -spread * _bounded(plain), spread)
                if moves.var(0).mean().sqrt() < _NEGLIGIBLE_STEP * spread:
                    return
        # A penalty is about the rows as they are distributed, which thinning would change.
        if len(inputs) < _FEWEST_TO_THIN or self.regularised or self.penalty:
            fit(_batches(torch.arange(len(inputs)), order, _MIN_LOCAL_STEPS), moves)
        else:
            fit(_batches(_thinned(moves / spread, order), order, 1), moves)

    def state(self) -> dict[str, Tensor]:
        """Return a copy of all that the next step depends on."""
        if "optimizer" not in vars(self):
            return nest("weights", {k: v.clone() for k, v in self.module.state_dict().items()})
        flag = {"regularised": torch.tensor(True)} if self.regularised else {}
        return training_state(self.module, self.optimizer) | flag

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state` returned."""
        load_training_state(self.module, self.optimizer, state)
        self.regularised = "regularised" in state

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

    def _regress(
        self,
        inputs: Tensor,
        targets: Tensor,
        batches: list[Tensor],
        version: int,
        rate: float,
        spread: Tensor,
    ) -> None:
        """Train the bottom to output `targets` on these `batches` of row numbers."""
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

    def _overfits(
        self, inputs: Tensor, embeddings: Tensor, moves: Tensor, trained: Tensor, held_out: Tensor
    ) -> bool:
        """Judge the steps just taken on `trained` by the rows `held_out`, against a ridge fit."""

        def errors(rows: Tensor, made: Tensor) -> Tensor:
            return (made - moves[rows]).square().mean(1) / moves[rows].square().mean()

        seen, unseen = (
            errors(rows, forward_frozen(self.module, inputs[rows]) - embeddings[rows])
            for rows in (trained[:_MOST_HELD_OUT], held_out)
        )
        learnt, memorised = 1 - unseen.mean(), unseen.mean() - seen.mean()
        if learnt > memorised.clamp_min(0) and not self.regularised:
            return False
        linear = ridge_predictions(inputs[trained], moves[trained], inputs[held_out])
        excess = unseen - errors(held_out, linear)
        standard_errors = excess.mean() / excess.std() * len(excess) ** 0.5
        if self.regularised or memorised > _MEMORISED_SHARE:
            return bool(standard_errors > -2)
        return bool(learnt < 0 and standard_errors > 3)


def _batches(rows: Tensor, order: torch.Generator, at_least: int) -> list[Tensor]:
    drawn = draw_batches(len(rows), batch_size_for(len(rows)), order, at_least=at_least)
    return [rows[batch] for batch in drawn]


def _thinned(moves: Tensor, generator: torch.Generator) -> Tensor:
    """Return the numbers of the rows whose `moves` are long, and a random sample of the others.

    A row with a short move only holds the bottom in place, which a sample does as well. Weighting
    the sample up to undo the thinning adds noise, and learns less.
    """
    least = max(_LEAST_CHANCE, _FEWEST_THINNED / len(moves))
    chances = (moves.square().mean(1).sqrt().cpu() / _SHORT_MOVE).clamp_min(least)
    return (torch.rand(len(moves), generator=generator) < chances).nonzero()[:, 0]


def _bounded(steps: Tensor) -> Tensor:
    """Shorten long rows. Once most rows are fitted, the rest would move by many deviations."""
    lengths = steps.square().mean(1, keepdim=True).sqrt()
    return steps * (_LONGEST_STEP / lengths).clamp(max=1)


def _linear_part(inputs: Tensor, moves: Tensor, spread: Tensor) -> Tensor:
    """Return what a ridge regression explains of `moves`. Without the noise, it can be longer."""
    mean = moves.mean(0)
    explained = ridge_predictions(inputs, moves, inputs) - mean
    gain = (spread / explained.square().mean().sqrt()).clamp(max=_LINEAR_GAIN)
    return mean + gain * explained


def _whitened(steps: Tensor) -> Tensor:
    """Return `steps` with every direction they use equally strong, and a mean square of one."""
    variances, axes = torch.linalg.eigh((steps.T @ steps).double() / len(steps))
    # Directions that hold only rounding error must stay weak.
    gains = (variances + 0.01 * variances.mean()).rsqrt()
    white: Tensor = steps @ (axes * gains @ axes.T).to(steps.dtype)
    return white / white.square().mean().sqrt()
