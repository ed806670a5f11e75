"""What the label holder does alone once the parties are frozen: RVFR's Stages 2 to 4."""

from dataclasses import replace

import torch

from flwr_vfl.data.labels.splitting import TEST, VALIDATION
from flwr_vfl.heads.head import Examples
from flwr_vfl.hooks.server import HookContext, join
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.model import ServerModel
from flwr_vfl.randomness import derive_generator


def fit_final(model: ServerModel, data: Embedded, key: bytes, *, refit: bool) -> HookContext:
    """Fit the tables of levels and the hooks, and if `refit` the head, without the test rows.

    Returns
    -------
    HookContext
        Of the fit, with the suspects among the training and validation rows, and with the notes
        and findings of the calibration.
    """
    known = data[: int((data.split != TEST).sum())]
    model.levels.fit(known.blocks, known.mask, model.manifest.levels)
    (blocks, mask), sent = model.held(known.blocks, known.mask), known.mask
    known = replace(known, blocks=blocks, mask=mask)
    context = model.context(
        "fit",
        known.mask,
        rows=known.rows,
        targets=known.targets,
        weights=known.weights,
        is_validation=known.split == VALIDATION,
        generator=derive_generator(key, "hooks"),
        notes=model.levels.notes(),
    )
    pipeline = model.pipeline
    features = join(
        pipeline.before_head(pipeline.on_embeddings(known.blocks, context), context)
    ).detach()
    examples = Examples(features, known.targets, context.mask, known.weights)
    if refit:
        train = examples.take(context.available.any(1) & ~context.is_validation)
        validation = examples.take(context.is_validation)
        model.head.fit(train, validation, derive_generator(key, "head"))
    model.head.module.requires_grad_(False).eval()
    if not model.task.is_regression:
        rescaling = model.head.calibrate(examples, context.is_validation)
        if rescaling is not None:
            slope, shift = rescaling.tolist()
            context.findings["calibration"] = {"slope": slope, "shift": shift}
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
    context.suspects = context.suspects | (sent & ~mask)
    return context
