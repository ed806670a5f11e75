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
from flwr_vfl.defenses import Consensus
from flwr_vfl.defenses.level_tables import LevelTables
from flwr_vfl.errors import InputError
from flwr_vfl.heads.final import FinalHead
from flwr_vfl.heads.intervals import Interval
from flwr_vfl.hooks.pipeline import Pipeline
from flwr_vfl.hooks.server import Blocks, HookContext, Phase, join
from flwr_vfl.model_settings import OWN_FEATURES, StrategySettings, tensor_like
from flwr_vfl.models.task import Task, score_count
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.enumeration import MOST_TRIES, count_tries, enumerated_interval
from flwr_vfl.prediction.hook_lists import (
    build_hooks,
    check_same_hooks,
    hooks_to_load,
)
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderModelFiles

_CHUNK = 16_384
_TRIES_FOR_A_SUMMARY = 500_000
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
    kept : dict
        For each party whose half an earlier model trained, that model's id and digest.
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
    kept: dict[str, list[str]] = field(default_factory=dict)
    format: int = storage.FORMAT_VERSION
    libraries: dict[str, str] = field(default_factory=lambda: {n: version(n) for n in _LIBRARIES})

    @property
    def blocks(self) -> dict[str, int]:
        """Each block's width, by party."""
        return dict(zip(self.parties, self.widths, strict=True))

    def half_of(self, party: str) -> tuple[str, str]:
        """Return the id and the digest by which a party knows its half of this model."""
        model, digest = self.kept.get(party, (self.model, self.digest))
        return model, digest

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
    levels : LevelTables
        Of the parties that declared levels.
    """

    manifest: Manifest
    settings: StrategySettings
    task: Task
    head: FinalHead
    pipeline: Pipeline
    tensors: dict[str, Tensor]
    levels: LevelTables = field(default_factory=LevelTables)

    @property
    def trusted(self) -> Sequence[str]:
        """The parties that are assumed never to lie."""
        return (*self.settings.trusted, OWN_FEATURES)

    @property
    def tolerated_liars(self) -> int | None:
        """How many liars its certificates allow for, or None if it gives none."""
        if self.has_points:
            return self.settings.liars
        return self._liars if self.tries() else self.pipeline.tolerated_liars(self.task)

    @property
    def _liars(self) -> int:
        """How many liars to allow for. A `Consensus` among the user's hooks has its own number."""
        own = None if self.has_points else self.pipeline.tolerated_liars(self.task)
        return self.settings.liars if own is None else own

    @property
    def bits_per_row(self) -> dict[str, float | None]:
        """For each party, the most that a row's message reveals. None for real numbers."""
        counts, strays = self.manifest.levels, self.levels.strays
        return {
            party: math.log2(counts[party]) if party in strays and not strays[party] else None
            for party in self.manifest.weights
        }

    @property
    def holds_to_levels(self) -> bool:
        """Whether its head or defence does so. Certified predictions do under any defence."""
        return self.has_points or any(hook.holds_to_levels for hook in self.pipeline.hooks)

    def tries(self, liars: Sequence[str] = ()) -> int | None:
        """Return how many messages a row's interval takes to try, or None if they are too many.

        That is for these `liars`, or by default for any that the model allows for.
        """
        free, values = self._free(liars), self.levels.values
        if not values or any(party not in values or party in self.trusted for party in free):
            return None
        count = count_tries({p: len(values[p]) for p in free}, len(liars) or self._liars)
        return count if count <= MOST_TRIES else None

    def sample_to_certify(self, rows: Embedded) -> Embedded:
        """Return as many evenly spaced `rows` as a training's summary can afford to certify."""
        return rows[:: max(1, math.ceil(len(rows) * (self.tries() or 0) / _TRIES_FOR_A_SUMMARY))]

    @property
    def always_overrules(self) -> bool:
        """Whether a `Consensus` enforces every hypothesis, in ordinary predictions too."""
        return any(isinstance(h, Consensus) and h.always_overrules for h in self.pipeline.hooks)

    def certify_cheaply(self, rows: Embedded) -> tuple[Embedded, Outcome]:
        """Return the `rows` that a summary can afford to certify, and their outcome.

        A consensus that always overrules proves nearly all that trying every level would, so it
        takes all rows. Otherwise they are an evenly spaced sample.
        """
        if self.always_overrules and rows.mask.all():
            return rows, self.predict(rows.blocks, rows.mask, certify=True, prove=False)
        rows = self.sample_to_certify(rows)
        return rows, self.predict(rows.blocks, rows.mask, certify=True)

    def held(self, blocks: Blocks, mask: Tensor, certify: bool = False) -> tuple[Blocks, Tensor]:
        """Return what the hooks get: no block that is far from all of its party's levels."""
        is_held = self.levels.values and (certify or self.holds_to_levels)
        return self.levels.hold(blocks, mask, self.trusted) if is_held else (blocks, mask)

    @property
    def has_points(self) -> bool:
        """Whether the scores are a sum of points by party, and no party can move another's."""
        return self.head.has_points and self.pipeline.is_blockwise

    @torch.no_grad()
    def points(self, blocks: Blocks, mask: Tensor) -> Tensor | None:
        """Return each party's points ``[rows, parties, scores]``, if the model has points."""
        if not self.has_points:
            return None
        return self.head.points(*self._features(*self.held(blocks, mask)))

    @torch.no_grad()
    def interval(
        self, blocks: Blocks, mask: Tensor, scores: Tensor, liars: Sequence[str] = ()
    ) -> Interval | None:
        """Return the exact range of these `scores`, if known. `liars` names them, if known."""
        blocks, mask = self.held(blocks, mask, certify=True)
        free, count = self._free(liars), len(liars) or self._liars
        # With one score, the ends of a table of points are levels, and there is nothing to try.
        if self.tries(liars) and not (self.has_points and score_count(self.task) == 1):

            def scoring(blocks: Blocks, mask: Tensor) -> Tensor:
                return self.scores(blocks, self.context("predict", mask))

            levels = {party: self.levels.values[party] for party in free}
            return enumerated_interval(self.task, scoring, blocks, mask, scores, levels, count)
        if not self.has_points:
            return None
        is_free = [party in free for party in self.manifest.parties]
        return self.head.interval(*self._features(blocks, mask), scores, is_free, count)

    def _free(self, liars: Sequence[str]) -> Sequence[str]:
        return liars or [party for party in self.manifest.parties if party not in self.trusted]

    def _features(self, blocks: Blocks, mask: Tensor) -> tuple[Tensor, Tensor]:
        context = self.context("predict", mask)
        features = self.pipeline.before_head(self.pipeline.on_embeddings(blocks, context), context)
        return join(features), context.mask

    def context(self, phase: Phase, mask: Tensor, **more: Any) -> HookContext:
        """Return a context for rows with this mask."""
        more |= {"task": self.task, "trusted": self.trusted, "has_intervals": bool(self.tries())}
        return HookContext(phase, self.manifest.parties, mask, **more)

    def scores(self, blocks: Blocks, context: HookContext) -> Tensor:
        """Run the hooks and the head. Gradients flow, so that an audit can attack through it."""
        features = self.pipeline.before_head(self.pipeline.on_embeddings(blocks, context), context)
        nobody = ~context.available.any(1)
        scores = self.head.scores(join(features), context.mask, nobody, self.tensors["baseline"])
        return self.pipeline.after_head(scores, context)

    @torch.no_grad()
    def predict(
        self,
        blocks: Blocks,
        mask: Tensor,
        *,
        certify: bool = False,
        correct: bool = True,
        prove: bool = True,
    ) -> Outcome:
        """Return the outcome for any number of rows.

        With `certify` and without `prove`, it follows the rule of certified predictions, and saves
        the work of their intervals.
        """
        scores, suspects, certified = [], [], []
        blocks, kept = self.held(blocks, mask, certify)
        # Hooks are asked to certify only where that is the one way, or changes no score.
        by_hooks = certify and (not self.tries() or (self.always_overrules and not prove))
        for start in range(0, max(1, len(mask)), _CHUNK):
            part = slice(start, start + _CHUNK)
            context = self.context("predict", kept[part], certify=by_hooks, correct=correct)
            scores.append(self.scores({p: block[part] for p, block in blocks.items()}, context))
            suspects.append(context.suspects)
            certified += [] if context.certified is None else [context.certified]
        outcome = Outcome(
            torch.cat(scores),
            torch.cat(suspects) | (mask & ~kept),
            torch.cat(certified) if certified else None,
        )
        if certify and prove and (interval := self.interval(blocks, kept, outcome.scores)):
            outcome.interval, outcome.certified = interval, interval.certified
        return outcome

    def save(self, folder: Path) -> None:
        """Write the weights, then the manifest, whose presence marks the model as whole."""
        files, tensors = (
            HolderModelFiles(folder),
            self.head.state_dict() | self.pipeline.state_dict() | self.levels.state_dict(),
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
        return cls(manifest, settings, task, head, pipeline, rest, LevelTables.from_state(tensors))
