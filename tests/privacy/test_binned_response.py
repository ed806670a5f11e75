import math

import numpy as np
import pytest

from flwr_vfl.privacy.binned_response import binned_response

ROWS = 20_000
IDS, TRAINING = [str(row) for row in range(ROWS)], np.arange(ROWS) % 4 > 0


@pytest.mark.parametrize(("epsilon", "bins"), [(1.0, 2), (3.0, 5)])
@pytest.mark.parametrize("offset", [0, -1e6])
def test_rows_keep_their_quantile_bin_as_often_as_the_budget_allows(epsilon, bins, offset):
    values = offset + 1000 * np.random.default_rng(0).lognormal(size=ROWS)
    noisy = binned_response(values, TRAINING, IDS, epsilon, bytes(32))
    true = values.argsort().argsort() * bins // ROWS
    kept = (np.unique(noisy, return_inverse=True)[1] == true).mean()
    assert kept == pytest.approx(1 / (1 + (bins - 1) * math.exp(-0.9 * epsilon)), abs=0.02)


def test_other_rows_than_training_rows_move_no_edge():
    values = np.random.default_rng(0).normal(size=ROWS)
    first, second = (
        binned_response(np.where(TRAINING, values, other), TRAINING, IDS, 1.0, bytes(32))
        for other in (-9.0, 9.0)
    )
    assert np.array_equal(first[TRAINING], second[TRAINING])
