"""The label holder's half of a trained model, and its files."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from flwr_vfl.data.labels.reading import Target
from flwr_vfl.errors import InputError
from flwr_vfl.heads.final import FinalHead
from flwr_vfl.heads.intervals import Interval
from flwr_vfl.hooks.pipeline import Pipeline
from flwr_vfl.hooks.server import Blocks, HookContext, Phase, join
from flwr_vfl.model_settings import OWN_FEATURES, StrategySettings, tensor_like
from flwr_vfl.models.task import Task
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.hook_lists import (
    build_hooks,
    check_same_hooks,
    hooks_to_load,
)
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderModelFiles

_CHUNK = 16_384
_TRIES_FOR_A_SUMMARY = 1_000_000
_LIBRARIES = ("flwr", "torch", "numpy", "pandas")


@dataclass
class Manifest:
    """What ties a head to the bottoms it was fitted on.

    Attributes
    ----------
    model, digest : str
        Sent with every request, and checked by the party against its own record.
    parties, widths : list
        The head's blocks in order. The label holder's own features come last.
    weights : dict
        For each party, the digest of its final weights.
    hooks : list
        The class name of every hook, the defence's included. None stands for an unknown one.
    levels : dict
        For each party that releases levels, how many it declared.
    format : int
        The stored format that the model was trained in.
    """

    model: str
    digest: str
    parties: list[str]
    widths: list[int]
    weights: dict[str, str | None]
    target: dict[str, Any]
    settings: dict[str, Any]
    preprocessing: dict[str, Any] | None
    hooks: Sequence[str | None]
    levels: dict[str, int] = field(default_factory=dict)
    format: int = storage.FORMAT_VERSION
    libraries: dict[str, str] = field(default_factory=lambda: {n: version(n) for n in _LIBRARIES})

    @property
    def blocks(self) -> dict[str, int]:
        """Each block's width, by party."""
        return dict(zip(self.parties, self.widths, strict=True))

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Return the manifest in a model's folder."""
        if not (path := HolderModelFiles(folder).manifest).exists():
            raise InputError(f"{folder} holds no trained model. Train first, or check the path.")
        return cls(**storage.load_json(path, "manifest"))


@dataclass
class Outcome:
    """The model's answer for some rows. The masks are ``[rows, parties]``."""

    scores: Tensor
    suspects: Tensor
    certified: Tensor | None
    interval: Interval | None = None

    def proven(self, task: Task, targets: Tensor) -> Tensor | None:
        """Return 1 for each row that is right and certified and else 0, if the model certifies."""
        if self.certified is None:
            return None
        return (self.certified & (task.decide(self.scores) == targets)).double()


@dataclass
class ServerModel:
    """The final head with its hooks.

    Attributes
    ----------
    tensors : dict
        ``baseline``, the scores of a row that nobody holds; ``scale``, the mean and deviation of
        regression targets; and under ``own/`` the learner for the label holder's own features.
    """

    manifest: Manifest
    settings: StrategySettings
    task: Task
    head: FinalHead
    pipeline: Pipeline
    tensors: dict[str, Tensor]

    @property
    def trusted(self) -> Sequence[str]:
        """The parties that are assumed never to lie."""
        return (*self.settings.trusted, OWN_FEATURES)

    @property
    def tolerated_liars(self) -> int | None:
        """How many liars its certificates allow for, or None if it gives none."""
        return self.settings.liars if self.has_points else self.pipeline.tolerated_liars(self.task)

    @property
    def bits_per_row(self) -> dict[str, float | None]:
        """For each party, the most that a row's message can reveal. None for real numbers."""
        counts = self.manifest.levels
        return {p: math.log2(counts[p]) if p in counts else None for p in self.manifest.weights}

    def sample_to_certify(self, rows: Embedded) -> Embedded:
        """Return as many evenly spaced `rows` as a training's summary can afford to certify."""
        tries = sum(self.manifest.levels.values())
        return rows[:: max(1, math.ceil(len(rows) * tries / _TRIES_FOR_A_SUMMARY))]

    @property
    def has_points(self) -> bool:
        """Whether the scores are a sum of points by party, and no party can move another's."""
        return self.head.has_points and self.pipeline.is_blockwise

    @torch.no_grad()
    def points(self, blocks: Blocks, mask: Tensor) -> Tensor | None:
        """Return each party's points ``[rows, parties, scores]``, if the model has points."""
        return self.head.points(*self._features(blocks, mask)) if self.has_points else None

    @torch.no_grad()
    def interval(
        self, blocks: Blocks, mask: Tensor, scores: Tensor, liars: Sequence[str] = ()
    ) -> Interval | None:
        """Return the exact range of these `scores`, if known. `liars` names them, if known."""
        if not self.has_points:
            return None
        free = [p in liars if liars else p not in self.trusted for p in self.manifest.parties]
        count = len(liars) or self.settings.liars
        return self.head.interval(*self._features(blocks, mask), scores, free, count)

    def _features(self, blocks: Blocks, mask: Tensor) -> tuple[Tensor, Tensor]:
        context = self.context("predict", mask)
        features = self.pipeline.before_head(self.pipeline.on_embeddings(blocks, context), context)
        return join(features), context.mask

    def context(self, phase: Phase, mask: Tensor, **more: Any) -> HookContext:
        """Return a context for rows with this mask."""
        parties = self.manifest.parties
        return HookContext(phase, parties, mask, task=self.task, trusted=self.trusted, **more)

    def scores(self, blocks: Blocks, context: HookContext) -> Tensor:
        """Run the hooks and the head. Gradients flow, so that an audit can attack through it."""
        features = self.pipeline.before_head(self.pipeline.on_embeddings(blocks, context), context)
        nobody = ~context.available.any(1)
        scores = self.head.scores(join(features), context.mask, nobody, self.tensors["baseline"])
        return self.pipeline.after_head(scores, context)

    @torch.no_grad()
    def predict(
        self, blocks: Blocks, mask: Tensor, *, certify: bool = False, correct: bool = True
    ) -> Outcome:
        """Return the outcome for any number of rows."""
        scores, suspects, certified = [], [], []
        for start in range(0, max(1, len(mask)), _CHUNK):
            part = slice(start, start + _CHUNK)
            context = self.context("predict", mask[part], certify=certify, correct=correct)
            scores.append(self.scores({p: block[part] for p, block in blocks.items()}, context))
            suspects.append(context.suspects)
            certified += [] if context.certified is None else [context.certified]
        outcome = Outcome(
            torch.cat(scores), torch.cat(suspects), torch.cat(certified) if certified else None
        )
        if certify and (interval := self.interval(blocks, mask, outcome.scores)):
            outcome.interval, outcome.certified = interval, interval.certified
        return outcome

    def save(self, folder: Path) -> None:
        """Write the weights, then the manifest, whose presence marks the model as whole."""
        files, tensors = (
            HolderModelFiles(folder),
            self.head.state_dict() | self.pipeline.state_dict(),
        )
        storage.save(files.weights, "model", {"model": self.manifest.model}, tensors | self.tensors)
        storage.save_json(files.manifest, "manifest", asdict(self.manifest))

    @classmethod
    def load(cls, folder: Path, overrides: Mapping[str, Any] | None = None) -> Self:
        """Read a model. `overrides` replace stored settings, such as objects passed from Python."""
        manifest = Manifest.load(folder)
        stored, changes = manifest.settings["hooks"], dict(overrides or {})
        if "hooks" in changes:
            changes["hooks"] = hooks_to_load(stored, changes["hooks"])
        settings = StrategySettings.parse(manifest.settings | changes, str(folder))
        pipeline = Pipeline(build_hooks(settings, manifest.format))
        check_same_hooks(manifest.hooks, pipeline.hooks)
        fields, tensors = storage.load(HolderModelFiles(folder).weights, "model")
        if fields["model"] != manifest.model:
            raise InputError(f"The files in {folder} are from different models. Restore them.")
        like, target = tensor_like(settings), Target.from_state(manifest.target)
        tensors = {key: value.to(like.device) for key, value in tensors.items()}
        task = Task(target.kind, len(target.classes) or len(target.columns), settings.threshold)
        head = settings.build_head(manifest.blocks, task, like)
        try:
            head.load_state_dict(tensors)
        except RuntimeError as error:
            raise InputError(
                f"The head does not fit the weights in {folder}: {error} Use the same module as "
                "in training."
            ) from error
        pipeline.load_state_dict(tensors)
        rest = {k: v for k, v in tensors.items() if k.startswith(("baseline", "scale", "own/"))}
        return cls(manifest, settings, task, head, pipeline, rest)
