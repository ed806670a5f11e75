"""The interface between a schedule and the model that a party trains."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor, nn


class Learner(ABC):
    """Maps a party's inputs to embeddings, and learns from their gradient.

    Every random draw depends on a key and the version alone, so repeating a step from the same
    state gives the same result, in any process.

    Attributes
    ----------
    module : nn.Module
        The present map from inputs to embeddings. Its state dict is the stored model.
    """

    module: nn.Module

    @abstractmethod
    def embed(self, inputs: Tensor, *, is_training: bool = False) -> Tensor:
        """Return the embeddings ``[rows, width]``. `is_training` marks all the training rows."""

    @abstractmethod
    def follow(
        self,
        inputs: Tensor,
        gradient: Tensor,
        version: int,
        rate: float,
        embeddings: Tensor | None = None,
    ) -> None:
        """Move the embeddings of all training rows against their `gradient` ``[rows, width]``.

        Parameters
        ----------
        rate : float
            The share of the learning rate to use.
        embeddings : Tensor, optional
            The present embeddings of `inputs`, if known. That saves a pass.
        """

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """Return a copy of all that the next step needs, with the module's under ``weights/``."""

    @abstractmethod
    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state` returned."""
