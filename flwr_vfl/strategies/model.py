"""The label holder's half of a trained model, and its files."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from flwr_vfl import storage
from flwr_vfl.data.labels.reading import Target
from flwr_vfl.errors import InputError
from flwr_vfl.hooks.pipeline import Pipeline
from flwr_vfl.hooks.server import Blocks, HookContext, Phase, join
from flwr_vfl.models.additive import AdditiveHead
from flwr_vfl.models.calibration import flatten_top, rescale
from flwr_vfl.models.heads import Head, head_inputs, mlp_head
from flwr_vfl.models.intervals import Interval, exact_interval
from flwr_vfl.models.passes import check_trainable, output_width
from flwr_vfl.models.task import Task
from flwr_vfl.strategies.hook_lists import (
    build_hooks,
    check_same_hooks,
    class_names_of,
    hooks_to_load,
)
from flwr_vfl.strategies.settings import OWN_FEATURES, StrategySettings, tensor_like

CHECKPOINT = "checkpoint.safetensors"

_HEADS = {"mlp": mlp_head, "additive": AdditiveHead}
_CHUNK = 16_384
_LIBRARIES = ("flwr", "torch", "numpy", "pandas")


def model_folder(store: Path, name: str) -> Path:
    """Return where the model `name` lies in the label holder's store."""
    return store / "models" / name


def is_finished(folder: Path) -> bool:
    """Whether a model's training wrote all its files. Its checkpoint is the last to go."""
    return (folder / "manifest.json").exists() and not (folder / CHECKPOINT).exists()


def build_head(
    settings: StrategySettings, widths: Mapping[str, int], task: Task, like: Tensor
) -> nn.Module:
    """Return the unfitted head that the settings name, after checking that it fits."""
    settings.check_threshold(task.kind)
    if settings.is_additive:
        trusted, takes_scores = (*settings.trusted, OWN_FEATURES), settings.schedule == "one-shot"
        return AdditiveHead(
            widths,
            task,
            takes_scores=takes_scores,
            max_influence=settings.max_influence,
            trusted=trusted,
        ).to(like)
    source, inputs = settings.head.resolve(_HEADS), sum(widths.values())
    size = widths if isinstance(source, type) and issubclass(source, Head) else inputs
    head = settings.head.build(nn.Module, size, task.outputs, built_in=_HEADS).to(like)
    mask = torch.ones(2, len(widths), dtype=torch.bool, device=like.device)
    example, *more = head_inputs(head, like.new_zeros(2, inputs), mask)
    outputs = output_width(head, example, "head", *more)
    if outputs != task.outputs:
        raise InputError(
            f"The head gives {outputs} numbers per row, and this task needs {task.outputs}: one "
            "per class (two for a binary task), or one per regression target."
        )
    check_trainable(head, "head")
    return head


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
        The class name of every hook, the defence's included. Stored format 1 lacks it.
    """

    model: str
    digest: str
    parties: list[str]
    widths: list[int]
    weights: dict[str, str | None]
    target: dict[str, Any]
    settings: dict[str, Any]
    preprocessing: dict[str, Any] | None
    hooks: list[str] = field(default_factory=list)
    libraries: dict[str, str] = field(default_factory=lambda: {n: version(n) for n in _LIBRARIES})

    @property
    def blocks(self) -> dict[str, int]:
        """Each block's width, by party."""
        return dict(zip(self.parties, self.widths, strict=True))

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Return the manifest in a model's folder."""
        if not (folder / "manifest.json").exists():
            raise InputError(f"{folder} holds no trained model. Train first, or check the path.")
        return cls(**storage.load_json(folder / "manifest.json", "manifest"))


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
        regression targets; any ``rescaling`` for `rescale` and ``top`` for `flatten_top`; and under
        ``own/`` the bottom for the label holder's own features.
    """

    manifest: Manifest
    settings: StrategySettings
    task: Task
    head: nn.Module
    pipeline: Pipeline
    tensors: dict[str, Tensor]

    @property
    def trusted(self) -> Sequence[str]:
        """The parties that are assumed never to lie."""
        return (*self.settings.trusted, OWN_FEATURES)

    @property
    def tolerated_liars(self) -> int | None:
        """How many liars its certificates allow for, or None if it gives none."""
        return self.settings.liars if self.additive else self.pipeline.tolerated_liars(self.task)

    @property
    def additive(self) -> AdditiveHead | None:
        """The head, if the scores are the sum of its points and no party can move another's."""
        head = self.head
        return head if isinstance(head, AdditiveHead) and self.pipeline.is_blockwise else None

    @torch.no_grad()
    def points(self, blocks: Blocks, mask: Tensor) -> Tensor:
        """Return an additive model's points, ``[rows, parties, scores]``."""
        assert self.additive is not None
        context = self.context("predict", mask)
        features = self.pipeline.before_head(self.pipeline.on_embeddings(blocks, context), context)
        return self.additive.points(join(features), context.mask)

    def interval(self, points: Tensor, scores: Tensor, liars: Sequence[str] = ()) -> Interval:
        """Return the exact range of an additive model's answers. `liars` names them, if known."""
        assert self.additive is not None
        parties, (fewest, most) = self.manifest.parties, self.additive.ranges
        free = [p in liars if liars else p not in self.trusted for p in parties]
        below, above = (points - fewest)[:, free], (most - points)[:, free]
        return exact_interval(self.task, scores, below, above, len(liars) or self.settings.liars)

    def context(self, phase: Phase, mask: Tensor, **more: Any) -> HookContext:
        """Return a context for rows with this mask."""
        parties = self.manifest.parties
        return HookContext(phase, parties, mask, task=self.task, trusted=self.trusted, **more)

    def scores(self, blocks: Blocks, context: HookContext) -> Tensor:
        """Run the hooks and the head. Gradients flow, so that an audit can attack through it."""
        features = self.pipeline.before_head(self.pipeline.on_embeddings(blocks, context), context)
        nobody = ~context.available.any(1, keepdim=True)
        scores = self.head(*head_inputs(self.head, join(features), context.mask))
        if "rescaling" in self.tensors:
            scores = rescale(scores, self.tensors["rescaling"])
        if "top" in self.tensors:
            scores = flatten_top(scores, self.tensors["top"])
        if not isinstance(self.head, AdditiveHead):
            scores = torch.where(nobody, self.tensors["baseline"], scores)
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
        if certify and self.additive:
            outcome.interval = self.interval(self.points(blocks, mask), outcome.scores)
            outcome.certified = outcome.interval.certified
        return outcome

    def save(self, folder: Path) -> None:
        """Write the weights, then the manifest, whose presence marks the model as whole."""
        tensors = storage.nest("head", self.head.state_dict()) | self.pipeline.state_dict()
        fields = {"model": self.manifest.model}
        storage.save(folder / "model.safetensors", "model", fields, tensors | self.tensors)
        storage.save_json(folder / "manifest.json", "manifest", asdict(self.manifest))

    @classmethod
    def load(cls, folder: Path, overrides: Mapping[str, Any] | None = None) -> Self:
        """Read a model. `overrides` replace stored settings, such as objects passed from Python."""
        manifest = Manifest.load(folder)
        stored, changes = manifest.settings["hooks"], dict(overrides or {})
        if "hooks" in changes:
            changes["hooks"] = hooks_to_load(stored, changes["hooks"])
        settings = StrategySettings.parse(manifest.settings | changes, str(folder))
        pipeline = Pipeline(build_hooks(settings))
        check_same_hooks(manifest.hooks or class_names_of(stored), pipeline.hooks)
        fields, tensors = storage.load(folder / "model.safetensors", "model")
        if fields["model"] != manifest.model:
            raise InputError(f"The files in {folder} are from different models. Restore them.")
        like, target = tensor_like(settings), Target.from_state(manifest.target)
        tensors = {key: value.to(like.device) for key, value in tensors.items()}
        task = Task(target.kind, len(target.classes) or len(target.columns), settings.threshold)
        head = build_head(settings, manifest.blocks, task, like)
        try:
            head.load_state_dict(storage.unnest("head", tensors))
        except RuntimeError as error:
            raise InputError(
                f"The head does not fit the weights in {folder}: {error} Use the same module as "
                "in training."
            ) from error
        if not manifest.hooks and settings.defense == "rvfr":
            # Format 1 had one hook for recovery and purification, so the consensus came earlier.
            before, now = (f"hooks/{len(stored) + place}/" for place in (2, 3))
            tensors = {key.replace(before, now, 1): value for key, value in tensors.items()}
        pipeline.load_state_dict(tensors)
        rest = {k: v for k, v in tensors.items() if not k.startswith(("head/", "hooks/"))}
        return cls(manifest, settings, task, head.requires_grad_(False).eval(), pipeline, rest)
