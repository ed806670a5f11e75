"""Turn a model's outcome into the columns of the predictions."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from flwr_vfl.data.labels.target import Target
from flwr_vfl.strategies.model import Outcome, ServerModel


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
    return pd.DataFrame(columns)


def _names(mask: Tensor, parties: list[str]) -> np.ndarray:
    patterns, which = np.unique(mask.cpu().numpy(), axis=0, return_inverse=True)
    joined = ["|".join(np.array(parties)[pattern]) for pattern in patterns]
    return np.array(joined, dtype=object)[which]
