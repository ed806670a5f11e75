import torch

from flwr_vfl.defenses.numerical.scaling import BOUND, BlockScaler


def fitted(rows):
    scaler = BlockScaler([3, 5])
    scaler.fit(rows, present(rows), torch.zeros(len(rows), dtype=torch.long))
    return scaler


def present(rows):
    return torch.ones(len(rows), 2, dtype=torch.bool)


def normal(rows):
    return torch.randn(rows, 8, generator=torch.Generator().manual_seed(rows))


def test_a_few_wild_training_rows_hardly_move_the_scale():
    honest = normal(1000)
    poisoned = honest.clone()
    poisoned[:30, :3] = 1e5
    assert (fitted(poisoned).radius / fitted(honest).radius).max() < 1.15
    assert (fitted(poisoned).spread / fitted(honest).spread).max() < 1.4


def test_nothing_a_party_sends_in_training_widens_its_bound_or_touches_another_block():
    honest, later = normal(1000), 1e6 * normal(50)
    skewed = torch.cat([1e-4 * honest[:, :3], honest[:, 3:]], dim=1)
    bounded = fitted(skewed)(later, present(later))
    assert bounded.abs().max() <= BOUND
    assert torch.equal(bounded[:, 3:], fitted(honest)(later, present(later))[:, 3:])


def test_the_rows_of_a_rare_class_are_not_taken_for_outliers():
    rows, strata = normal(1000), (torch.arange(1000) < 10).long()
    rows[:10] += 20
    scaler = BlockScaler([3, 5])
    scaler.fit(rows, present(rows), strata)
    assert scaler.within_radius(rows[:10]).all()
