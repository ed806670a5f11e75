"""The label holder's own features, which take part as a trusted party that needs no messages."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from flwr_vfl import storage
from flwr_vfl.models.bottoms import DEFAULT_WIDTH, mlp
from flwr_vfl.models.learner import Learner
from flwr_vfl.models.passes import build_optimizer, forward_frozen
from flwr_vfl.protocol.messages import Embeddings, Finish, Start, Step
from flwr_vfl.randomness import derive_seed, seeded
from flwr_vfl.strategies.settings import StrategySettings


def build_own_bottom(shape: Sequence[int], like: Tensor) -> nn.Module:
    """Return the bottom for the label holder's own features."""
    return mlp(shape, DEFAULT_WIDTH).to(like)


class OwnFeatures:
    """Answers the same training requests as a party.

    Parameters
    ----------
    inputs : Tensor
        The training, validation and test rows, in that order.
    counts : tuple of int
        How many of them are training rows and validation rows.
    """

    def __init__(
        self, inputs: Tensor, counts: tuple[int, int], settings: StrategySettings, key: bytes
    ) -> None:
        self._inputs = inputs
        self._train, self._validation = inputs[: counts[0]], inputs[counts[0] : sum(counts)]
        with seeded(derive_seed(key, "bottom")):
            self.bottom = build_own_bottom(inputs.shape[1:], inputs)
        optimizer = build_optimizer(self.bottom, settings.optimizer, settings.learning_rate)
        self._learner = Learner(self.bottom, optimizer, key)
        self._versions: dict[int, dict[str, Tensor]] = {}
        self._batch: Tensor | None = None

    def answer(self, request: Start | Step | Finish) -> Embeddings:
        """Return what a party with these features would."""
        if isinstance(request, Finish):
            self._go_to(request.version)
            return Embeddings(width=DEFAULT_WIDTH, embeddings=self._embed(self._inputs))
        version, ends_epoch = 0, True
        if isinstance(request, Step):
            version, ends_epoch = request.version + 1, request.ends_epoch
            self._learn(request)
            self._versions = {v: state for v, state in self._versions.items() if v in request.keep}
        self._batch = request.batch
        if ends_epoch:
            state = self._learner.state()
            self._versions[version] = state | (
                {} if self._batch is None else {"batch": self._batch}
            )
        return Embeddings(
            width=DEFAULT_WIDTH,
            embeddings=self._embed(
                self._train if self._batch is None else self._train[self._batch]
            ),
            validation=self._embed(self._validation) if ends_epoch else None,
        )

    def state(self) -> dict[str, Tensor]:
        """Return the versions that the training may go on from or return to."""
        return {
            key: value
            for version, state in self._versions.items()
            for key, value in storage.nest(str(version), state).items()
        }

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state` returned."""
        versions = {key.partition("/")[0] for key in state}
        self._versions = {int(version): storage.unnest(version, state) for version in versions}
        self._go_to(max(self._versions))

    def _learn(self, request: Step) -> None:
        gradient, learner = request.gradient.to(self._inputs), self._learner
        if self._batch is None:
            learner.follow(self._train, gradient, request.version, request.rate)
        else:
            # This bottom has no dropout or BatchNorm, so a second pass equals the first.
            inputs = self._train[self._batch]
            learner.backward(inputs, learner.forward(inputs, request.version), gradient)

    def _go_to(self, version: int) -> None:
        self._learner.load_state(self._versions[version])
        self._batch = self._versions[version].get("batch")

    def _embed(self, inputs: Tensor) -> Tensor:
        return forward_frozen(self.bottom, inputs)
