"""Split each prediction into points by party, and name the weightiest reasons."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flwr_vfl.hooks.server import Blocks, masked
from flwr_vfl.model_settings import OWN_FEATURES
from flwr_vfl.prediction.model import Outcome, ServerModel
from flwr_vfl.prediction.shapley import shapley_values

_MOST_REASONS = 4


@dataclass
class Explanation:
    """Points that sum to the log-odds of the probability, or to the first target's score.

    Attributes
    ----------
    base : Tensor
        ``[rows]``.
    points : Tensor
        ``[rows, parties]``.
    """

    base: Tensor
    points: Tensor


def explained_score(model: ServerModel, scores: Tensor, outcome: Outcome) -> Tensor:
    """Return what the points sum to, for `scores`. The class is the one that `outcome` predicts."""
    scores = scores.double()
    if model.task.is_regression:
        return scores[:, 0]
    is_own = _own_class(model, outcome)
    return scores[is_own] - scores.masked_fill(is_own, -torch.inf).logsumexp(1)


@torch.no_grad()
def explain(
    model: ServerModel, blocks: Blocks, mask: Tensor, outcome: Outcome, certify: bool
) -> Explanation:
    """Return an additive head's own points, and for any other model Shapley values."""
    total = explained_score(model, outcome.scores, outcome)
    if (each := model.points(blocks, mask)) is None:

        def value(present: frozenset[int]) -> Tensor:
            shown = mask & torch.tensor([i in present for i in range(len(blocks))]).to(mask)
            scores = model.predict(masked(blocks, shown), shown, certify=certify).scores
            return explained_score(model, scores, outcome)

        points = torch.stack(shapley_values(value, len(blocks)), dim=1)
        return Explanation(total - points.sum(1), points)
    each = each.double()
    if model.task.kind != "multiclass":
        return Explanation(model.head.base[0].double().expand(len(each)), each[:, :, 0])
    # The log-odds of a class are its logit less a weighted mean of its rivals', less an entropy.
    is_own = _own_class(model, outcome)
    rivals = outcome.scores.double().masked_fill(is_own, -torch.inf).softmax(1)
    points = (each * (is_own.double() - rivals)[:, None]).sum(2)
    return Explanation(total - points.sum(1), points)


def name_reasons(
    explanation: Explanation,
    parties: Sequence[str],
    own_columns: Mapping[str, Tensor],
    codes: Mapping[str, Sequence[str]],
) -> list[str]:
    """Return for each row what moved it most in the direction that it lies from the base.

    Parameters
    ----------
    own_columns : mapping
        For each of the label holder's columns, its part ``[rows]`` of the own features' score.
    codes : mapping
        For a party that releases reason codes, one for each row, or ``""``.
    """
    points = explanation.points.cpu()
    weights = dict(zip(parties, points.T, strict=True))
    if own_columns:
        own, parts = weights.pop(OWN_FEATURES), torch.stack([*own_columns.values()], 1).cpu()
        scale = own.abs() / torch.maximum(parts.sum(1).abs(), parts.abs().amax(1)).clamp_min(1e-12)
        parts = parts * scale[:, None]
    else:
        parts = points[:, :0]
    names = [*weights, *(name.replace("|", "/") for name in own_columns)]
    towards = torch.cat([points[:, : len(weights)], parts], 1) * points.sum(1, keepdim=True).sign()
    sizes, ranked = (part.tolist() for part in towards.topk(min(_MOST_REASONS, len(names))))
    by_place = {place: codes[party] for place, party in enumerate(weights) if party in codes}

    def name(row: int, place: int) -> str:
        code = by_place[place][row] if place in by_place else ""
        return f"{names[place]}: {code}" if code else names[place]

    return [
        "|".join(name(row, place) for place, size in zip(*pair, strict=True) if size > 1e-9)
        for row, pair in enumerate(zip(ranked, sizes, strict=True))
    ]


def read_codes(extra: np.ndarray) -> list[str]:
    """Return the reason codes in a party's extra bytes, as text that is safe to join and show."""
    texts = (bytes(row)[:256].decode(errors="ignore").replace("|", "/") for row in extra)
    return ["".join(filter(str.isprintable, text)).strip() for text in texts]


def _own_class(model: ServerModel, outcome: Outcome) -> Tensor:
    """Return ``[rows, classes]``, true for the class that ``probability`` is about."""
    classes = outcome.scores.argmax(1)
    classes = torch.ones_like(classes) if model.task.kind == "binary" else classes
    return torch.nn.functional.one_hot(classes, model.task.outputs).bool()
