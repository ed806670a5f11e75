import numpy as np
import pytest
import torch

from flwr_vfl.audit.privacy.scores import identification, recovery, ssim
from simulations.privacy.bench import Images
from simulations.privacy.clients import client


def test_identification_counts_guesses_nearest_to_their_own_row():
    rows = torch.arange(4.0)[:, None]
    assert identification(rows, rows + 0.4) == 1
    assert identification(rows, rows[[0, 1, 3, 2]]) == 0.5
    assert identification(rows, torch.zeros(4, 1)) == 0.25


def test_identical_rows_share_the_credit():
    assert identification(torch.zeros(4, 1), torch.zeros(4, 1)) == 0.25


def test_ssim_of_a_copy_a_negative_and_two_flat_images():
    images = torch.rand(3, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    assert ssim(images, images) == pytest.approx(1)
    assert ssim(images, 1 - images) < -0.9
    flat = torch.ones(1, 1, 12, 12).double()
    assert ssim(0.2 * flat, 0.4 * flat) == pytest.approx(0.1601 / 0.2001, abs=1e-4)


def test_recovery_joins_a_columns_features_and_skips_constant_ones():
    truth = torch.tensor([[1.0, 1, 1, 5], [-1, -1, -1, 5]])
    guess = truth * torch.tensor([1, 0, -1, 1])
    assert recovery(truth, guess, ["a", "a", "b", "c"]) == {"a": 0.5, "b": 0}


@pytest.mark.parametrize("seed", range(4))
def test_a_copy_in_other_colours_is_a_leak_and_other_images_are_none(seed):
    draws, rows = np.random.default_rng(seed), torch.arange(100)
    pixels = draws.integers(256, size=(200, 12, 12, 3), dtype=np.uint8)
    scorer = client(Images(pixels, np.arange(200) % 2, 200), None).scorer
    mix = torch.from_numpy(np.linalg.qr(draws.normal(size=(3, 3)))[0]).float()
    guess = torch.einsum("ab,nbhw->nahw", mix, scorer.inputs[rows])
    assert scorer.score(rows, guess).ssim < 0.7
    leak = scorer.score_in_any_colours(rows, guess)
    assert (leak.identified, leak.ssim) == (1, pytest.approx(1, abs=1e-4))
    assert scorer.score_in_any_colours(rows, scorer.inputs[100:]).identified <= 0.05
