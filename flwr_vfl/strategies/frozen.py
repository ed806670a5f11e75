"""What the label holder does alone once the parties are frozen: RVFR's Stages 2 to 4."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from flwr_vfl import storage
from flwr_vfl.data.labels.splitting import TEST, TRAIN, VALIDATION
from flwr_vfl.hooks.server import Blocks, HookContext, join
from flwr_vfl.models.additive import AdditiveHead
from flwr_vfl.models.calibration import fit_rescaling, fit_top, rescale
from flwr_vfl.models.heads import Examples, fit_head, head_inputs
from flwr_vfl.models.passes import forward_frozen
from flwr_vfl.models.task import rows_of
from flwr_vfl.randomness import derive_generator
from flwr_vfl.strategies.model import ServerModel

_KEPT_ROWS = {TRAIN: 20_000, VALIDATION: 5_000, TEST: 20_000}


@dataclass
class Embedded:
    """Rows with their final embeddings, true targets, part of the split and any weights."""

    blocks: Blocks
    mask: Tensor
    targets: Tensor
    split: Tensor
    rows: Tensor
    weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.mask)

    def __getitem__(self, index: Tensor | slice) -> Self:
        blocks = {party: block[index] for party, block in self.blocks.items()}
        rest = (self.mask, self.targets, self.split, self.rows)
        mask, targets, split, rows = (tensor[index] for tensor in rest)
        return type(self)(blocks, mask, targets, split, rows, rows_of(self.weights, index))

    def part(self, part: int) -> Self:
        """Return one part of the split. The parts lie in order, so this copies nothing."""
        return self[int((self.split < part).sum()) : int((self.split <= part).sum())]

    def save_sample(self, folder: Path, generator: torch.Generator) -> None:
        """Keep a shuffled sample of each part, so that the model can be audited without parties."""
        chosen = []
        for part, most in _KEPT_ROWS.items():
            rows = (self.split.cpu() == part).nonzero()[:, 0]
            chosen.append(rows[torch.randperm(len(rows), generator=generator)[:most]])
        sample = {k: v for k, v in vars(self[torch.cat(chosen)]).items() if v is not None}
        tensors = storage.nest("blocks", sample.pop("blocks")) | sample
        fields = {"parties": list(self.blocks)}
        storage.save(folder / "embeddings.safetensors", "embeddings", fields, tensors)

    @classmethod
    def load_sample(cls, folder: Path, device: torch.device) -> Self:
        """Read back what `save_sample` wrote."""
        fields, tensors = storage.load(folder / "embeddings.safetensors", "embeddings")
        tensors = {key: value.to(device) for key, value in tensors.items()}
        blocks = {party: tensors.pop(f"blocks/{party}") for party in fields["parties"]}
        return cls(blocks, **tensors)


def fit_final(model: ServerModel, data: Embedded, key: bytes, *, refit: bool) -> HookContext:
    """Fit the hooks, and if `refit` the head, without the test rows.

    Returns
    -------
    HookContext
        Of the fit, with the suspects among the training and validation rows, and with the notes
        and findings of the calibration.
    """
    known = data[: int((data.split != TEST).sum())]
    context = model.context(
        "fit",
        known.mask,
        rows=known.rows,
        targets=known.targets,
        weights=known.weights,
        is_validation=known.split == VALIDATION,
        generator=derive_generator(key, "hooks"),
    )
    pipeline = model.pipeline
    features = join(
        pipeline.before_head(pipeline.on_embeddings(known.blocks, context), context)
    ).detach()
    examples = Examples(features, known.targets, context.mask, known.weights)
    if refit:
        train = examples.take(context.available.any(1) & ~context.is_validation)
        validation = examples.take(context.is_validation)
        if isinstance(model.head, AdditiveHead):
            model.head.fit(train, validation, derive_generator(key, "head"), calibrate=True)
        else:
            fit_head(model.head, model.task, train, validation, derive_generator(key, "head"))
    model.head.requires_grad_(False).eval()
    model.tensors = {k: v for k, v in model.tensors.items() if k not in ("rescaling", "top")}
    if not model.task.is_regression:
        _calibrate(model, examples, context)
    held_out = known.part(VALIDATION) if context.is_validation.any() else known
    calibration = model.context(
        "calibrate",
        held_out.mask,
        rows=held_out.rows,
        targets=held_out.targets,
        weights=held_out.weights,
        notes=context.notes,
        findings=context.findings,
    )
    with torch.no_grad():
        model.scores(held_out.blocks, calibration)
    return context


def _calibrate(model: ServerModel, known: Examples, context: HookContext) -> None:
    """Correct the fitted head's probabilities, where the validation rows show that they are off."""
    head, held_out = model.head, context.is_validation
    scores = forward_frozen(head, *head_inputs(head, known.features, known.mask))
    rows = scores[held_out], known.targets[held_out], rows_of(known.weights, held_out)
    # Points must sum to the log-odds and stay within their bounds, so only their base may move.
    rescaling = fit_rescaling(model.task, *rows, keep_slope=isinstance(head, AdditiveHead))
    if rescaling is not None:
        context.findings["calibration"] = {
            "slope": float(rescaling[0]),
            "shift": float(rescaling[1]),
        }
        if isinstance(head, AdditiveHead):
            head.base += float(rescaling[1])
        else:
            model.tensors["rescaling"] = rescaling.to(scores)
            scores = rescale(scores, rescaling)
    has_top = model.task.kind == "binary" and not isinstance(head, AdditiveHead)
    if has_top and (top := fit_top(scores, known.targets, known.weights)) is not None:
        model.tensors["top"] = top.to(scores)
