import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from flwr_vfl.clients.bottom import build_bottom
from flwr_vfl.errors import InputError


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
@pytest.mark.parametrize("width", [3, 16])
def test_no_feature_of_a_sequence_loses_its_scale(fit, order, width):
    rng = np.random.default_rng(0)
    steps = rng.normal(size=(200, 20, width))
    steps[..., 0] = 1e5 + 3e4 * steps[..., 0]
    steps[..., 1] *= 1e-3
    steps[..., 2] = steps[..., 2] > 1.5
    table, fitted = fit(steps.transpose(order))
    fitted.check(table)
    spread = fitted.transform(table)[:, 0].transpose(order).std(axis=(0, 1))
    assert (table.notes, fitted.shape) == ([], (1, *table.array.shape[1:]))
    assert 0.5 < spread.min() <= spread.max() < 1.1


def test_images_keep_one_scale(fit):
    images = load_digits().images
    for array in (images / 16, images.astype(np.uint8), images[:, :4, :4]):
        table, fitted = fit(array)
        assert len(np.unique(fitted.transform(table))) == 17


def test_a_raw_array_reaches_the_partys_module_as_it_is(fit):
    class Recorder(nn.EmbeddingBag):
        def forward(self, rows):
            self.rows = rows
            return super().forward(rows)

    def build(**keys):
        table, fitted = fit(tokens, bottom=lambda shape, width: Recorder(50_000, 2), **keys)
        inputs = torch.from_numpy(fitted.transform(table))
        return build_bottom(table.options, 0 * inputs[:2], bytes(32), fitted.state()), inputs

    tokens = np.random.default_rng(0).integers(0, 50_000, (30, 5))
    bottom, inputs = build(columns={"x": "raw"})
    bottom(inputs)
    assert bottom.module.rows.dtype == torch.int64
    assert np.array_equal(bottom.module.rows, tokens)
    with pytest.raises(InputError, match=r'set columns = { x = "raw" }'):
        build()


def test_raw_floats_keep_their_shape_and_digits_and_huge_integers_are_refused(fit):
    steps = np.random.default_rng(0).normal(1e6, size=(30, 20, 3))
    table, fitted = fit(steps, columns={"x": "raw"})
    assert np.array_equal(fitted.transform(table), steps)
    table, fitted = fit(np.array([[2**24 + 1], [0]]), columns={"x": "raw"})
    with pytest.raises(InputError, match="up to 16,777,216"):
        fitted.transform(table)
