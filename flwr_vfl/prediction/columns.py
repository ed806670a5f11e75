"""Turn a model's outcome into the columns of the predictions."""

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
        mean, spread = model.tensors["scale"].cpu()
        values = (scores * spread + mean).numpy()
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
        mean, spread = _units(model)
        columns["low"] = outcome.interval.low.cpu().numpy() * spread + mean
        columns["high"] = outcome.interval.high.cpu().numpy() * spread + mean
    return pd.DataFrame(columns)


def points_columns(model: ServerModel, explanation: Explanation) -> dict[str, np.ndarray]:
    """Return the columns of points: in log-odds, or in the units of the first target."""
    mean, spread = _units(model)
    parties = zip(model.manifest.parties, explanation.points.cpu().numpy().T, strict=True)
    base = {"points_base": explanation.base.cpu().numpy() * spread + mean}
    # A party that is itself called "base" must not replace that column.
    return base | {f"points_{p}{'_' * (p == 'base')}": points * spread for p, points in parties}


def _units(model: ServerModel) -> tuple[float, float]:
    """Return the mean and deviation that the first score is standardised by."""
    mean, spread = model.tensors["scale"][:, 0].tolist() if model.task.is_regression else (0, 1)
    return mean, spread


def _names(mask: Tensor, parties: list[str]) -> np.ndarray:
    patterns, which = np.unique(mask.cpu().numpy(), axis=0, return_inverse=True)
    joined = ["|".join(np.array(parties)[pattern]) for pattern in patterns]
    return np.array(joined, dtype=object)[which]
