import pytest
import torch

from flwr_vfl.evaluation.statistics import Scored
from flwr_vfl.heads.additive import AdditiveHead
from flwr_vfl.heads.calibration import fit_rescaling, fit_top, flatten_top, rescale
from flwr_vfl.heads.head import Examples
from flwr_vfl.models.task import Task

BINARY = Task("binary", 2)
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


def test_a_wrong_slope_and_rate_are_found_and_right_ones_are_left_alone():
    targets = ((1.5 * ODDS + 1.5).sigmoid() > DRAWS).long()
    assert fit_rescaling(BINARY, SCORES, targets).tolist() == pytest.approx([1.5, 1.5], abs=0.08)
    assert fit_rescaling(BINARY, SCORES, targets, keep_slope=True)[0] == 1
    assert fit_rescaling(BINARY, SCORES[:100], targets[:100]) is None
    assert fit_rescaling(BINARY, SCORES, (ODDS.sigmoid() > DRAWS).long()) is None


def test_weights_on_one_class_shift_the_odds_by_their_ratio():
    targets = (ODDS.sigmoid() > DRAWS).long()
    found = fit_rescaling(BINARY, SCORES, targets, 1 + 2.0 * targets)
    assert found.tolist() == pytest.approx([1, 1.0986], abs=0.08)


def test_many_classes_get_a_temperature_which_changes_no_decision():
    generator = torch.Generator().manual_seed(1)
    scores = 3 * torch.randn(3000, 4, generator=generator)
    targets = torch.multinomial((scores / 2).softmax(1), 1, generator=generator)[:, 0]
    found = fit_rescaling(Task("multiclass", 4), scores, targets)
    assert found.tolist() == pytest.approx([0.5, 0], abs=0.04)
    assert torch.equal(rescale(scores, found).argmax(1), scores.argmax(1))


@pytest.mark.parametrize("adds_up", [True, False])
def test_a_scorecard_is_refitted_only_if_its_probabilities_are_biased(adds_up):
    features = 2 * torch.randn(20_000, 2, generator=torch.Generator().manual_seed(2)) - 1
    chances = features.sum(1).sigmoid()
    targets = ((chances if adds_up else (2 * chances).clamp(max=0.7)) > DRAWS).long()
    rows = Examples(features, targets, torch.ones(20_000, 2, dtype=torch.bool))
    bound = None if adds_up else 1.5
    head = AdditiveHead(
        {"a": 1, "b": 1}, BINARY, takes_scores=True, max_influence=bound, trusted="a"
    )
    errors = []
    for calibrate in (False, True):
        head.fit(rows, rows, torch.Generator(), calibrate=calibrate)
        errors.append(Scored(BINARY, head(features, rows.mask), targets).statistics()["ece"])
    assert errors[1] == errors[0] if adds_up else errors[1] < 0.85 * errors[0]
    assert adds_up or head.table[1].abs().max() <= bound
