import numpy as np
import pytest
import torch

from flwr_vfl import Estimator
from flwr_vfl.learners.cross_fitting import CrossFitted


@pytest.mark.parametrize(
    ("loss", "counts"), [("logistic", [300_000, 90]), ("softmax", [240_000, 90, 60_000])]
)
def test_a_large_table_is_sampled_without_losing_a_rare_class(loss, counts):
    seen = []

    class Recording(Estimator):
        def fit(self, train, held_out):
            seen.append((train, held_out))

        def predict(self, inputs):
            return np.zeros((len(inputs), 1))

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    gradient = 1 / len(counts) - torch.nn.functional.one_hot(labels)
    gradient = gradient[:, 1:] if loss == "logistic" else gradient
    inputs = torch.stack([labels, torch.arange(len(labels))], 1).float()
    CrossFitted(Recording, gradient.shape[1], [], bytes(32)).solve(inputs, gradient, loss, None)

    assert len(seen) == 3
    for train, held_out in seen:
        assert not np.isin(held_out.inputs[:, 1], train.inputs[:, 1]).any()
        for sample, size, share in ((train, 150_000, 2 / 3), (held_out, 30_000, 1 / 3)):
            classes = sample.inputs[:, 0].astype(int)
            assert len(classes) == size
            assert (classes == 1).sum() == round(90 * share)
            assert np.bincount(classes, sample.weights) == pytest.approx(share * np.array(counts))
