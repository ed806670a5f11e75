import pytest
import torch
from sklearn.linear_model import RidgeCV

from flwr_vfl.learners.ridge import ridge_predictions


@pytest.mark.parametrize(("rows", "columns"), [(400, 30), (60, 200)])
def test_it_predicts_about_as_scikit_learns_and_ignores_a_rotation(rows, columns):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows + 500, columns, generator=generator, dtype=torch.float64)
    x[:, :3] *= 4
    y = x[:, :2] + 5 + 3 * torch.randn(len(x), 2, generator=generator)
    ours = ridge_predictions(x[:rows], y[:rows], x[rows:])
    theirs = (
        RidgeCV([10.0**power for power in range(-2, 6)]).fit(x[:rows], y[:rows]).predict(x[rows:])
    )
    assert (ours - y[rows:]).square().mean() < 1.1 * (
        y[rows:] - torch.tensor(theirs)
    ).square().mean()
    turned = x @ torch.linalg.qr(torch.randn(columns, columns, generator=generator).double())[0]
    torch.testing.assert_close(ridge_predictions(turned[:rows], y[:rows], turned[rows:]), ours)


def test_constant_inputs_give_the_mean():
    y = torch.arange(10.0)[:, None]
    assert ridge_predictions(torch.ones(10, 3), y, torch.ones(1, 3)).item() == 4.5
