"""A party's extension points. Release limits and adversarial parties are both built on them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor, nn

from flwr_vfl.randomness import derive_generator

Phase = Literal["train", "validation", "test", "predict"]


@dataclass
class PartyContext:
    """What a party's hook may know about the rows in hand.

    Attributes
    ----------
    ids : sequence of str
        The rows' ids, in the order of the tensors.
    inputs : Tensor
        The rows after preprocessing, and once `PartyHook.on_inputs` has run, after that too.
    step : int
        How many gradients the bottom has taken.
    epoch : int
        How many epochs it has completed.
    key : bytes
        A secret of the party's that stays the same across restarts.
    """

    phase: Phase
    ids: Sequence[str]
    inputs: Tensor
    _: KW_ONLY
    party: str = ""
    bottom: nn.Module = field(default_factory=nn.Identity)
    step: int = 0
    epoch: int = 0
    key: bytes = b""

    @cached_property
    def generator(self) -> torch.Generator:
        """A random stream that is the same when a request is repeated, and for no other.

        Noise that recurred for other rows or other weights could be subtracted out.
        """
        digest = hashlib.sha256(json.dumps(list(self.ids)).encode())
        for tensor in (self.inputs, *self.bottom.parameters()):
            digest.update(tensor.detach().cpu().numpy().tobytes())
        return derive_generator(self.key, "hooks", self.phase, self.step, digest.hexdigest())


class PartyHook:
    """Base class of a party's hooks. Override what you need; return new tensors.

    A deployed party is a new process for every message, so whatever a hook learns must be in
    its `state_dict`.
    """

    def on_inputs(self, inputs: Tensor, context: PartyContext) -> Tensor:
        """Change rows before the bottom sees them. It may run twice for the same rows."""
        return inputs

    def on_release(self, embeddings: Tensor, context: PartyContext) -> Tensor:
        """Change the embeddings ``[rows, width]`` that are about to be sent."""
        return embeddings

    def on_gradients(self, gradients: Tensor, context: PartyContext) -> Tensor:
        """Change the gradients ``[rows, width]`` that came, before the bottom learns from them."""
        return gradients

    def state_dict(self) -> dict[str, Tensor]:
        """Return what is to be saved with the bottom."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""
