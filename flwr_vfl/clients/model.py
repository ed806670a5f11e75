"""One model as a party holds it: the bottom, and the only path by which embeddings leave."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from flwr_vfl import storage
from flwr_vfl.clients.bottom import build_bottom
from flwr_vfl.clients.limits import ReleaseLimit
from flwr_vfl.clients.settings import PartySettings
from flwr_vfl.clients.store import Store
from flwr_vfl.devices import choose_device
from flwr_vfl.errors import InputError
from flwr_vfl.hooks.party import PartyContext, PartyHook, Phase
from flwr_vfl.models.passes import forward_frozen, output_width
from flwr_vfl.protocol.encoding import Encoding
from flwr_vfl.protocol.messages import Schedule
from flwr_vfl.randomness import derive_key


@dataclass
class Record:
    """What a party wrote down when a training started. `final` is set once it is finished."""

    party: str
    model: str
    manifest: str
    dataset: str
    fingerprint: dict[str, Any]
    schedule: Schedule
    encoding: Encoding
    train_rows: int
    validation_rows: int
    shape: list[int]
    settings: dict[str, Any]
    preprocessing: dict[str, Any]
    final: int | None = None

    @classmethod
    def load(cls, folder: Path) -> tuple[Self, dict[str, Tensor]]:
        """Return the record in a model's folder, with its rows and any final weights."""
        fields, tensors = storage.load(folder / "model.safetensors", "party model")
        return cls(**fields), tensors

    def save(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        """Write the record into a model's folder."""
        storage.save(folder / "model.safetensors", "party model", asdict(self), tensors)


class PartyModel:
    """A bottom with the party's hooks and release limits around it."""

    def __init__(self, record: Record, settings: PartySettings, store: Store) -> None:
        self.record, self.store = record, store
        self.settings = settings.for_model(record.settings)
        self.folder = store.model_folder(record.model)
        self.example = torch.zeros(
            2,
            *record.shape,
            dtype=getattr(torch, self.settings.precision),
            device=choose_device(self.settings.device),
        )
        self.bottom = build_bottom(self.settings, self.example, store.secret)
        self.width = output_width(self.bottom, self.example, "bottom")
        if settings.width is not None and self.width > settings.width:
            raise InputError(
                f"The bottom gives {self.width} numbers per row, and 'width' allows "
                f"{settings.width}. Train one with a narrower last layer, or raise 'width'."
            )
        self.hooks = self._build_hooks()
        self.step = self.epoch = 0
        self._hook_key = derive_key(store.secret, "hooks")

    def prepare(self, phase: Phase, ids: Sequence[str], inputs: Tensor) -> PartyContext:
        """Return the context for these rows, with `on_inputs` applied."""
        inputs = inputs.to(self.example)
        context = PartyContext(
            phase,
            ids,
            inputs,
            party=self.record.party,
            bottom=self.bottom,
            step=self.step,
            epoch=self.epoch,
            key=self._hook_key,
        )
        for hook in self.hooks:
            context.inputs = hook.on_inputs(context.inputs, context)
        return context

    def embed(self, phase: Phase, ids: Sequence[str], inputs: Tensor) -> Tensor:
        """Release the embeddings of these rows, from an evaluation pass."""
        if not len(ids):
            return self.example.new_zeros(0, self.width)
        context = self.prepare(phase, ids, inputs)
        return self.release(forward_frozen(self.bottom, context.inputs), context)

    def release(self, embeddings: Tensor, context: PartyContext, *, batch: bool = False) -> Tensor:
        """Apply the hooks and then the limits, and log what leaves.

        Parameters
        ----------
        batch : bool
            Whether the pass was in training mode. Dropout and batch statistics then make it a
            version of its own, whose noise no other release may share.
        """
        for hook in self.hooks:
            embeddings = hook.on_release(embeddings, context)
        limits, version = self.settings, ""
        if limits.max_versions is not None:
            # The same draws under two scales would cancel, and leave the bare embedding.
            scales = f"{limits.clip} {limits.noise}"
            # Through batch statistics, a row's embedding also depends on its neighbours' values.
            file = self.record.fingerprint.get("sha256") or ""
            version = self.digest(scales, *((self.step, file, *context.ids) if batch else ()))
            self.store.count_version(version, limits.max_versions)
        if limits.clip is not None:
            key = derive_key(self.store.secret, "noise")
            limit = ReleaseLimit(limits.clip, limits.noise, key, version)
            embeddings = limit.on_release(embeddings, context)
        self.store.log(
            "release",
            model=self.record.model,
            phase=context.phase,
            step=self.step,
            rows=len(context.ids),
            width=self.width,
            noise=limits.noise,
        )
        return embeddings

    def digest(self, *extra: str | int) -> str:
        """Return a keyed digest of the function from a raw row to its embedding."""
        digest = hashlib.sha256(json.dumps(self.record.preprocessing, sort_keys=True).encode())
        for tensor in self.bottom.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return derive_key(self.store.secret, "version", digest.hexdigest(), *extra).hex()[:32]

    def hook_state(self) -> dict[str, Tensor]:
        """Return the state of every hook."""
        state: dict[str, Tensor] = {}
        for name, hook in self._named_hooks():
            state |= storage.nest(name, hook.state_dict())
        return state

    def load_hook_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `hook_state` returned. A hook with nothing in it starts fresh."""
        self.hooks = self._build_hooks()
        for name, hook in self._named_hooks():
            if own := storage.unnest(name, state):
                hook.load_state_dict(own)

    def load_final(self, tensors: Mapping[str, Tensor]) -> None:
        """Take the weights of a finished model."""
        try:
            self.bottom.load_state_dict(storage.unnest("weights", tensors))
        except RuntimeError as error:
            raise InputError(
                f"The bottom does not fit the weights in {self.folder}: {error} Use the same "
                "module as in training."
            ) from error
        self.load_hook_state(tensors)
        self.step, self.epoch = self.record.final or 0, int(tensors["epoch"])

    def _build_hooks(self) -> list[PartyHook]:
        return [hook.build(PartyHook) for hook in self.settings.hooks]

    def _named_hooks(self) -> list[tuple[str, PartyHook]]:
        """Name each hook by its class, so that adding another kind takes no state from it."""
        kinds = [type(hook).__name__ for hook in self.hooks]
        names = (f"hooks/{kinds[:i].count(kind)}-{kind}" for i, kind in enumerate(kinds))
        return list(zip(names, self.hooks, strict=True))
