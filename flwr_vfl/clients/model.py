"""One model as a party holds it: the bottom, and the only path by which embeddings leave."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from flwr_vfl.clients.bottom import build_bottom, build_learner
from flwr_vfl.clients.levels import Quantiser, level_count
from flwr_vfl.clients.limits import ReleaseLimit
from flwr_vfl.clients.settings import PartySettings
from flwr_vfl.clients.store import Store
from flwr_vfl.devices import choose_device
from flwr_vfl.errors import InputError
from flwr_vfl.hooks.party import PartyContext, Phase
from flwr_vfl.learners.bottom import BottomLearner
from flwr_vfl.learners.building import choose_learner
from flwr_vfl.learners.model import LocalModel
from flwr_vfl.models.task import Loss
from flwr_vfl.protocol.encoding import Encoding
from flwr_vfl.protocol.refusals import Refusal, RefusedError
from flwr_vfl.randomness import derive_key
from flwr_vfl.store import storage
from flwr_vfl.store.layout import PartyModelFiles, PartyStore

# A training takes two sets of sums, and each resumption may take one again.
_SETS_PER_VERSION = 8


@dataclass
class Record:
    """What a party wrote down when a training started. `final` is set once it is finished."""

    party: str
    model: str
    manifest: str
    dataset: str
    fingerprint: dict[str, Any]
    schedule: str
    encoding: Encoding
    train_rows: int
    validation_rows: int
    shape: list[int]
    settings: dict[str, Any]
    preprocessing: dict[str, Any]
    final: int | None = None
    loss: Loss | None = None
    scores: int | None = None
    name: str = ""

    @classmethod
    def load(cls, folder: Path) -> tuple[Self, dict[str, Tensor]]:
        """Return the record in a model's folder, with its rows and any final weights."""
        fields, tensors = storage.load(PartyModelFiles(folder).weights, "party model")
        fields["settings"] = {"levels": "off"} | fields["settings"]
        return cls(**fields), tensors

    @property
    def is_before_format_3(self) -> bool:
        """Whether it runs its hooks before its levels, and places those by plain k-means."""
        return "max_versions_per_month" not in self.settings

    def save(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        """Write the record into a model's folder."""
        storage.save(PartyModelFiles(folder).weights, "party model", asdict(self), tensors)


class PartyModel(LocalModel):
    """A party's model with its release limits, its count of releases and its log.

    Attributes
    ----------
    last_release : tuple of Tensor
        Of the rows last released, the inputs that the learner saw, and ``[rows]``, true where the
        hooks then left the embedding as it was.
    """

    last_release: tuple[Tensor, Tensor]

    def __init__(self, record: Record, settings: PartySettings, store: Store) -> None:
        self.record, self.store = record, store
        self.settings = settings.for_model(record.settings, record.scores)
        self.level_count = level_count(self.settings.levels, record.scores)
        self.files = store.files.model(record.model)
        self.folder = self.files.folder
        dtype, device = getattr(torch, self.settings.precision), choose_device(self.settings.device)
        example = torch.zeros(2, *record.shape, dtype=dtype, device=device)
        key = derive_key(store.secret, "learner")

        def bottom() -> BottomLearner:
            module = build_bottom(self.settings, example, store.secret, record.preprocessing)
            return build_learner(self.settings, module, example, key)

        learner = choose_learner(
            self.settings,
            bottom,
            example,
            record.preprocessing,
            key,
            scores=record.scores,
            width=self.settings.width,
        )
        self.bottom, self._levels = learner.module, example.new_zeros(0)
        hook_key = derive_key(store.secret, "hooks")
        super().__init__(record.party, learner, example, self.settings.hooks, hook_key)
        if settings.width is not None and self.width > (record.scores or settings.width):
            raise InputError(
                f"The bottom gives {self.width} numbers per row, and 'width' allows "
                f"{settings.width}. Train one with a narrower last layer, or raise 'width'.",
                key="width",
            )

    @property
    def alters_embeddings(self) -> bool:
        """Whether what it releases may differ from what its learner computes."""
        return bool(self.hooks or self.settings.clip or self.level_count)

    def release(self, embeddings: Tensor, context: PartyContext, *, batch: bool = False) -> Tensor:
        """Apply the hooks and the limits, and log what leaves.

        Hooks come after levels, so that one can play a liar, and before the limits on real numbers.
        In a `batch`, dropout and batch statistics make the pass a version of its own, whose noise
        no other release may share.
        """
        hooks_come_last = bool(self.level_count) and not self.record.is_before_format_3
        if not hooks_come_last:
            embeddings = self._run_hooks(embeddings, context)
        embeddings, bits = self._limit(embeddings, context, batch), {}
        if self.level_count:
            bits = {"bits": math.log2(self.level_count)}
            embeddings = self._quantise(embeddings, context.phase, self.level_count)
        if hooks_come_last:
            embeddings = self._run_hooks(embeddings, context)
            # Nothing bounds what a hook put in a level's place.
            bits = bits if self.last_release[1].all() else {}
        self.store.log(
            "release",
            model=self.record.model,
            phase=context.phase,
            step=self.step,
            rows=len(context.ids),
            width=self.width,
            noise=self.settings.noise,
            **bits,
        )
        return embeddings

    def count_sums(self, digest: str, count: int) -> None:
        """Log a set of sums, and count it. Malformed keys could read a little from each."""
        versions = self.settings.max_versions_per_month
        self.store.count_sums(digest, versions and _SETS_PER_VERSION * versions)
        self.store.log("sums", model=self.record.model, count=count)

    def to_levels(self, embeddings: Tensor) -> Tensor:
        """Return each row's nearest level, if there are levels. It counts and logs nothing."""
        if not self.level_count:
            return embeddings
        return self._levels[self._quantiser().nearest(embeddings, self._levels)]

    def _quantiser(self) -> Quantiser:
        loss = None if self.record.is_before_format_3 else self.record.loss
        return Quantiser(loss, self.bottom.state_dict().get("offset", 0.0))

    def _run_hooks(self, embeddings: Tensor, context: PartyContext) -> Tensor:
        changed = super().release(embeddings.clone() if self.hooks else embeddings, context)
        is_kept = torch.full((len(embeddings),), not self.hooks)
        if self.hooks and changed.shape == embeddings.shape:
            is_kept = (changed == embeddings.to(changed.device)).all(1).cpu()
        self.last_release = context.inputs, is_kept
        return changed

    def _limit(self, embeddings: Tensor, context: PartyContext, batch: bool) -> Tensor:
        limits, version = self.settings, ""
        if limits.max_versions is not None:
            # The same draws under two scales would cancel, and leave the bare embedding.
            scales = f"{limits.clip} {limits.noise}"
            # Through batch statistics, a row's embedding also depends on its neighbours' values.
            file = self.record.fingerprint.get("sha256") or ""
            version = self.digest(scales, *((self.step, file, *context.ids) if batch else ()))
            self.store.count_version(version, limits.max_versions)
        if limits.clip is None:
            return embeddings
        key = derive_key(self.store.secret, "noise")
        return ReleaseLimit(limits.clip, limits.noise, key, version).on_release(embeddings, context)

    def _quantise(self, embeddings: Tensor, phase: Phase, count: int) -> Tensor:
        """Return each row's nearest level, and count the version. Training rows place them."""
        record, is_new = self.record, phase == "train" and self.record.final is None
        if record.final is None and not (self.step and (is_new or len(self._levels))):
            raise RefusedError(Refusal.NEEDS_LEVELS_OFF, "A run asked for an untrained model.")
        # NaN would be one more value to tell rows apart by.
        embeddings = embeddings.nan_to_num(0.0, 0.0, 0.0)
        if is_new:
            self._levels = self._quantiser().place(embeddings, count)
        levels = self._levels.cpu().numpy().tobytes().hex()
        version = self.digest(levels, str(self.settings.noise))
        if is_new:
            self.store.count_this_month(record.model, version, self.settings.max_versions_per_month)
        self.store.count_bits(version, math.log2(count))
        return self.to_levels(embeddings)

    def digest(self, *extra: str | int) -> str:
        """Return a keyed digest of the function from a raw row to its embedding."""
        digest = hashlib.sha256(json.dumps(self.record.preprocessing, sort_keys=True).encode())
        for tensor in self.bottom.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return derive_key(self.store.secret, "version", digest.hexdigest(), *extra).hex()[:32]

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
        self._levels = tensors.get("levels", self._levels).to(self.example)
        self.step, self.epoch = self.record.final or 0, int(tensors["epoch"])

    def save_final(self, version: int, rows: Tensor) -> None:
        """Store the present weights as the finished model, with the `rows` that took part."""
        record = replace(self.record, final=version)
        final = {"rows": rows, "epoch": torch.tensor(self.epoch)} | self.hook_state()
        final |= {"levels": self._levels} if self.level_count else {}
        record.save(self.folder, final | storage.nest("weights", self.bottom.state_dict()))
        # Only now, or a failed save would be taken for done when the request comes again.
        self.record = record


def newest_model(store: Path, prefix: str = "") -> Path | None:
    """Return the folder of the newest finished model whose id has this `prefix`, if any."""
    weights = (PartyModelFiles(folder).weights for folder in PartyStore(store).model_folders())
    files = sorted(filter(Path.exists, weights), key=lambda file: -file.stat().st_mtime)
    finished = (
        f.parent
        for f in files
        if f.parent.name.startswith(prefix) and Record.load(f.parent)[0].final is not None
    )
    return next(finished, None)
