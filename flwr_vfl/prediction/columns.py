"""Turn a model's outcome into the columns of the predictions."""

import math
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from flwr_vfl.data.labels.target import Target
from flwr_vfl.prediction.explanations import Explanation
from flwr_vfl.prediction.model import Outcome, ServerModel


def prediction_frame(
    model: ServerModel, ids: np.ndarray, outcome: Outcome, mask: Tensor
) -> pd.DataFrame:
    """Return one row per id. `mask` ``[rows, parties]`` says whose embeddings were there."""
    target, scores = Target.from_state(model.manifest.target), outcome.scores.double().cpu()
    columns: dict[str, Any] = {"id": ids}
    if model.task.is_regression:
        values = _as_written(model, scores)
        several = zip(target.columns, values.T, strict=True) if len(target.columns) > 1 else ()
        columns |= {"prediction": values[:, 0], "probability": np.nan}
        columns |= {f"prediction_{name}": column for name, column in several}
    else:
        chances = scores.softmax(1)
        decided = model.task.decide(outcome.scores).cpu().numpy()
        columns["prediction"] = np.array(target.classes, dtype=object)[decided]
        columns["probability"] = (
            chances[:, 1] if target.kind == "binary" else chances.amax(1)
        ).numpy()
    columns["missing"] = _names(~mask, model.manifest.parties)
    columns["suspects"] = _names(outcome.suspects, model.manifest.parties)
    if outcome.certified is not None:
        columns["certified"] = outcome.certified.cpu().numpy()
    if outcome.interval is not None:
        for name, end in (("low", outcome.interval.low), ("high", outcome.interval.high)):
            columns[name] = _as_written(model, end.cpu()[:, None])[:, 0]
    if target.kind == "multiclass":
        names = (f"probability_{name}" for name in target.classes)
        columns |= zip(names, chances.numpy().T, strict=True)
    return pd.DataFrame(columns)


def points_columns(model: ServerModel, explanation: Explanation) -> dict[str, np.ndarray]:
    """Return the columns of points: in log-odds, or on the scale of the first target's link."""
    mean, spread = points_units(model)
    parties = zip(model.manifest.parties, explanation.points.cpu().numpy().T, strict=True)
    base = {"points_base": explanation.base.cpu().numpy() * spread + mean}
    # A party that is itself called "base" must not replace that column.
    return base | {f"points_{p}{'_' * (p == 'base')}": points * spread for p, points in parties}


def points_units(model: ServerModel) -> tuple[float, float]:
    """Return what to add to the base points, and what to multiply all points by, for a user."""
    mean, spread = model.tensors["scale"][:, 0].tolist() if model.task.is_regression else (0, 1)
    return (math.log(mean), 1) if model.has_points and model.head.link.is_log else (mean, spread)


def _as_written(model: ServerModel, values: Tensor) -> np.ndarray:
    """Undo the standardisation of the first few targets' `values` ``[rows, targets]``."""
    if not model.task.is_regression:
        return values.numpy()
    mean, spread = model.tensors["scale"].cpu()[:, : values.shape[1]]
    # Neither rounding nor a hook may take an amount below zero.
    has_floor = np.isfinite(model.head.link.zeros[: values.shape[1]] or -np.inf)
    return np.asarray(values * spread + mean).clip(np.where(has_floor, 0, -np.inf))


def _names(mask: Tensor, parties: list[str]) -> np.ndarray:
    patterns, which = np.unique(mask.cpu().numpy(), axis=0, return_inverse=True)
    joined = ["|".join(np.array(parties)[pattern]) for pattern in patterns]
    return np.array(joined, dtype=object)[which]
