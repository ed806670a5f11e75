import copy

import pytest
import torch

from flwr_vfl.models.adam import LeanAdam
from flwr_vfl.models.bottoms import cnn
from flwr_vfl.models.passes import load_training_state, training_state


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_takes_torchs_steps_also_after_a_restore_and_with_a_frozen_layer(dtype):
    torch.manual_seed(0)
    images, stock = torch.randn(8, 3, 6, 6, dtype=dtype), cnn((3, 6, 6), 4, 4, 8).to(dtype)
    stock[-1].bias.requires_grad_(False)
    lean = copy.deepcopy(stock)

    def steps(module, optimizer, count):
        for _ in range(count):
            optimizer.zero_grad()
            module(images).square().sum().backward()
            optimizer.step()
        return training_state(module, optimizer)

    expected = steps(stock, torch.optim.Adam(stock.parameters(), 0.01, fused=True), 6)
    halfway = steps(lean, LeanAdam(lean.parameters(), 0.01), 3)
    load_training_state(lean, restored := LeanAdam(lean.parameters(), 0.01), halfway)
    torch.testing.assert_close(steps(lean, restored, 3), expected, rtol=0, atol=0)
