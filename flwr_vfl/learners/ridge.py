"""Ridge regression whose penalty is chosen by generalised cross-validation (Golub et al., 1979).

It is in torch, so that it runs on a party's device and a party need not import scikit-learn.
"""

import torch
from torch import Tensor

_PENALTIES = torch.logspace(-3, 3, 19, dtype=torch.float64)
# The cost is cubic in the smaller of the rows and the columns.
_LARGEST_GRAM = 4000


def ridge_predictions(inputs: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
    """Fit `targets` ``[n, T]`` on `inputs` ``[n, ...]``, and return the values for `queries`.

    The result does not depend on a rotation of the inputs.
    """
    if min(len(inputs), inputs[0].numel()) > _LARGEST_GRAM:
        spread_out = slice(None, None, -(-len(inputs) // _LARGEST_GRAM))
        inputs, targets = inputs[spread_out], targets[spread_out]
    input_mean, target_mean = inputs.flatten(1).mean(0), targets.mean(0)
    x, y = inputs.flatten(1) - input_mean, targets - target_mean
    is_tall = len(x) > x.shape[1]
    variances, axes = torch.linalg.eigh((x.T @ x if is_tall else x @ x.T).double())
    variances = variances.clamp_min(1e-9 * variances[-1] + 1e-30)
    projected = axes.T @ (x.T @ y if is_tall else y).double()
    energies = projected.square().sum(1) / (variances if is_tall else 1)

    penalties = variances.mean() * _PENALTIES.to(variances.device)
    fitted_shares = variances / (variances + penalties[:, None])
    residuals = y.double().square().sum() - (1 - (1 - fitted_shares) ** 2) @ energies
    free_rows = len(x) - 1 - fitted_shares.sum(1)
    # A fit that uses up nearly all rows has no residual left to be judged by.
    errors = (residuals / free_rows**2).where(free_rows >= len(x) / 10, torch.inf)
    solution = (axes @ (projected / (variances + penalties[errors.argmin()])[:, None])).to(x.dtype)
    weights = solution if is_tall else x.T @ solution
    predictions: Tensor = queries.flatten(1) @ weights + (target_mean - input_mean @ weights)
    return predictions
