"""Black-box attacks: parties that send false embeddings without knowing the model."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

import torch
from torch import Tensor

from flwr_vfl.errors import InputError
from flwr_vfl.hooks.party import PartyContext, PartyHook, Phase

AT_INFERENCE = ("test", "predict")


def chosen_rows(ids: Sequence[str], share: float, salt: str = "") -> Tensor:
    """Return ``[rows]``, true for a `share` of the ids: the same ones for the same `salt`."""
    if share >= 1:
        return torch.ones(len(ids), dtype=torch.bool)
    digests = (hashlib.md5(f"{salt}{id_}".encode(), usedforsecurity=False).digest() for id_ in ids)
    return torch.tensor([int.from_bytes(d[:4]) < share * 2**32 for d in digests], dtype=torch.bool)


def rows_of(ids: Sequence[str], wanted: Collection[str]) -> Tensor:
    """Return ``[rows]``, true where the id is one of `wanted`."""
    wanted = set(map(str, wanted))
    return torch.tensor([id_ in wanted for id_ in ids], dtype=torch.bool)


@dataclass(kw_only=True)
class Lie(PartyHook):
    """A party that lies about a `share` of the rows, in some `phases`."""

    phases: Sequence[str] = AT_INFERENCE
    share: float = 1.0

    def __post_init__(self) -> None:
        if not set(self.phases) <= set(known := get_args(Phase)):
            raise InputError(f"An attack's phases are a list out of {known}, not {self.phases!r}.")

    def forge(self, embeddings: Tensor, context: PartyContext) -> Tensor:
        """Return what to send in place of `embeddings`."""
        raise NotImplementedError

    def on_release(self, embeddings: Tensor, context: PartyContext) -> Tensor:
        """Return the embeddings, with the chosen rows forged."""
        if context.phase not in self.phases:
            return embeddings
        rows = chosen_rows(context.ids, self.share).to(embeddings.device)
        return torch.where(rows[:, None], self.forge(embeddings, context), embeddings)


@dataclass(kw_only=True)
class Scale(Lie):
    """Multiply the embedding by `factor`."""

    factor: float = 10.0

    def forge(self, embeddings: Tensor, context: PartyContext) -> Tensor:
        """Return the scaled embeddings."""
        return self.factor * embeddings


@dataclass(kw_only=True)
class SignFlip(Scale):
    """Send the embedding's opposite. CoPur (Liu et al., 2022) uses a `factor` of -10."""

    factor: float = -1.0


@dataclass(kw_only=True)
class Noise(Lie):
    """Add Gaussian noise, `factor` times the embeddings' own size."""

    factor: float = 10.0

    def forge(self, embeddings: Tensor, context: PartyContext) -> Tensor:
        """Return the noisy embeddings."""
        draws = torch.randn(embeddings.shape, generator=context.generator).to(embeddings)
        return embeddings + self.factor * embeddings.square().mean().sqrt() * draws


@dataclass(kw_only=True)
class Skew(Noise):
    """Add large noise to some validation rows in training, to raise the defence's thresholds."""

    phases: Sequence[str] = ("validation",)
    share: float = 0.15


@dataclass(kw_only=True)
class Withhold(Lie):
    """Send nothing usable for the chosen rows: RVFR's threat model B (Eq. 5)."""

    def forge(self, embeddings: Tensor, context: PartyContext) -> Tensor:
        """Return NaN, which counts as missing."""
        return torch.full_like(embeddings, torch.nan)


@dataclass(kw_only=True)
class Swap(Lie):
    """Send `factor` times the mean embedding of the `known` ids, which are of the target class."""

    known: Sequence[str]
    factor: float = 1.0
    _typical: Tensor | None = field(default=None, init=False)

    def on_release(self, embeddings: Tensor, context: PartyContext) -> Tensor:
        """Record the known rows' mean embedding, and forge the chosen rows once there is one."""
        known = rows_of(context.ids, self.known)
        if known.any():
            self._typical = embeddings[known].mean(0)
        return embeddings if self._typical is None else super().on_release(embeddings, context)

    def forge(self, embeddings: Tensor, context: PartyContext) -> Tensor:
        """Return the target class's embedding."""
        assert self._typical is not None
        return self.factor * self._typical.to(embeddings)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the target class's embedding."""
        return {} if self._typical is None else {"typical": self._typical}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the target class's embedding."""
        self._typical = state["typical"]
