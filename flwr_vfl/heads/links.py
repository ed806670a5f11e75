"""Which losses a regression's head should try, given its targets and the setting ``loss``."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flwr_vfl.errors import InputError
from flwr_vfl.models.task import Link, LossName


def candidate_links(
    wanted: LossName | None, values: Tensor, scale: Tensor, names: Sequence[str]
) -> list[Link]:
    """Return the link that is `wanted`, or else the identity and for amounts the Poisson loss.

    That loss estimates any amount's mean. The gamma and Tweedie losses care less for errors on
    large amounts, and so overshoot them.

    Parameters
    ----------
    values : Tensor
        ``[rows, targets]``, as the user wrote them, without the test rows.
    scale : Tensor
        ``[2, targets]``, the mean and deviation that they are standardised by.
    """
    lowest = values.amin(0)
    is_amount = (lowest >= 0) & (scale[0] > 0)
    zeros = tuple((-scale[0] / scale[1]).where(is_amount, -torch.inf).tolist())
    unfit = lowest <= 0 if wanted == "gamma" else ~is_amount
    if wanted not in (None, "squared") and unfit.any():
        at, least = int(unfit.int().argmax()), "above 0" if wanted == "gamma" else "of 0 or more"
        raise InputError(
            f"loss = '{wanted}' needs targets {least}, and '{names[at]}' has {lowest[at]:g}. "
            "Leave 'loss' out, or correct the labels."
        )
    losses: list[LossName] = [wanted or "squared"]
    if wanted is None and is_amount.all():
        losses += ["poisson"]
    return [Link(loss, zeros if is_amount.any() else ()) for loss in losses]
