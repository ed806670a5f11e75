import pytest
import torch

from flwr_vfl.models.calibration import fit_top, flatten_top

GENERATOR = torch.Generator().manual_seed(0)
ODDS = 2 * torch.randn(20_000, generator=GENERATOR) - 2.5
SCORES = torch.stack([0 * ODDS, ODDS], dim=1)
DRAWS = torch.rand(len(ODDS), generator=GENERATOR)


def test_a_rate_that_levels_off_flattens_the_top_and_keeps_the_order():
    targets = (ODDS.sigmoid().clamp(max=0.78) > DRAWS).long()
    chances = flatten_top(SCORES, fit_top(SCORES, targets)).double().softmax(1)[:, 1]
    top = ODDS.topk(200).indices
    assert ODDS.sigmoid()[top].mean() > 0.93
    assert chances[top].mean() == pytest.approx(0.78, abs=0.04)
    assert (chances[ODDS.argsort()].diff() >= 0).all()


def test_scores_that_are_not_too_sure_stay_as_they_are():
    assert fit_top(SCORES, (ODDS > 0).long()) is None
    assert fit_top(SCORES[:500], torch.zeros(500, dtype=torch.long)) is None
