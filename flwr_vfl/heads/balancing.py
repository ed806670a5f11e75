"""Give a binary task's head a second look at the weak directions of the parties' embeddings.

Training stretches the one direction of a block that predicts the class alone. A head that sees the
block so is slow to overfit, but also misses what the other directions show only across parties.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flwr_vfl.heads.head import Examples, fit_head
from flwr_vfl.models.passes import forward_frozen
from flwr_vfl.models.task import Task

# In a block of one direction, the others hold only rounding error, which must stay small.
_LEAST_FACTOR = 0.1
_FEWEST_ROWS = 50
_STANDARD_ERRORS = 2


def fit_plain_or_balanced(
    head: nn.Sequential,
    task: Task,
    widths: Sequence[int],
    train: Examples,
    validation: Examples,
    generator: torch.Generator,
) -> None:
    """Do as `fit_head`, again on balanced blocks, and keep that fit if it is clearly better.

    The balancing is folded into the first layer of `head`, which must be dense. So either fit
    takes the features as they are.
    """
    other = copy.deepcopy(head)
    fit_head(head, task, train, validation, generator)
    if min(len(train.features), len(validation.features)) < _FEWEST_ROWS:
        return
    matrices = [_balancing(block) for block in train.features.split(list(widths), 1)]

    def balanced(rows: Examples) -> Examples:
        pairs = zip(rows.features.split(list(widths), 1), matrices, strict=True)
        return rows._replace(features=torch.cat([block @ matrix for block, matrix in pairs], 1))

    fit_head(other, task, balanced(train), balanced(validation), generator)
    weight = other[0].get_parameter("weight").detach()
    weight.copy_(weight @ torch.block_diag(*matrices).T)
    plain_losses, other_losses = (
        task.losses(
            forward_frozen(fit, validation.features), validation.targets, validation.weights
        )
        for fit in (head, other)
    )
    gains = plain_losses - other_losses
    if gains.mean() > _STANDARD_ERRORS * gains.std() / len(gains) ** 0.5:
        head.load_state_dict(other.state_dict())


def _balancing(block: Tensor) -> Tensor:
    """Return the map ``[width, width]`` that makes the leading direction as strong as the next.

    The block keeps its total variance.
    """
    variances, axes = torch.linalg.eigh(torch.atleast_2d(block.double().T.cov()))
    variances, factors = variances.clamp_min(1e-30), torch.ones_like(variances)
    if len(variances) > 1:
        factors[-1] = (variances[-2] / variances[-1]).sqrt().clamp_min(_LEAST_FACTOR)
    factors *= (variances.sum() / (variances * factors**2).sum()).sqrt()
    matrix: Tensor = axes * factors @ axes.T
    return matrix.to(block)
