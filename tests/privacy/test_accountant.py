import numpy as np
import pytest

from flwr_vfl.privacy.accountant import Accountant, composed, mu_of
from flwr_vfl.privacy.bounding import bound_values, bound_weights

KEY = bytes(32)


# From Google's dp-accounting, at a δ of 1e-5.
@pytest.mark.parametrize(("epsilon", "sigma"), [(0.5, 7.031827), (3, 1.390593), (8, 0.600229)])
def test_the_noise_is_that_of_the_analytic_gaussian_mechanism(epsilon, sigma):
    release = Accountant(epsilon, KEY).allot("all", 1, sensitivity=2)
    assert release.deviation == pytest.approx(2 * sigma, rel=1e-5)
    assert release.noise(40_000).std() == pytest.approx(2 * sigma, rel=0.02)


def test_the_budget_cannot_be_overspent_and_each_release_has_its_own_noise():
    accountant = Accountant(3, KEY)
    first, second = accountant.allot("a", 0.25, 1), accountant.allot("b", 0.7, 1)
    assert np.array_equal(first.noise(5), first.noise(5))
    assert abs(np.corrcoef(first.noise(5000), second.noise(5000))[0, 1]) < 0.05
    for name, share in (("a", 0.01), ("c", 0.06)):
        with pytest.raises(ValueError, match="overspend"):
            accountant.allot(name, share, 1)


def test_four_trainings_compose_like_half_the_noise():
    assert mu_of(composed([3, 3, 3, 3])) == pytest.approx(2 * mu_of(3))


TARGETS = {
    "heavy tail": lambda rng, n: 1e6 * np.exp(2 * rng.normal(size=n)),
    "far from zero": lambda rng, n: -2000 + rng.normal(size=n),
    "tiny": lambda rng, n: 1e-9 * rng.normal(size=n),
    "mostly zero": lambda rng, n: (rng.random(n) < 0.1) * rng.gamma(2, 500, n),
}


@pytest.mark.parametrize("rows", [210, 20_000])
@pytest.mark.parametrize("kind", TARGETS)
def test_bounded_values_keep_their_order_and_use_the_range(kind, rows):
    values = np.sort(TARGETS[kind](np.random.default_rng(0), rows))[:, None]
    bounded = bound_values(values, Accountant(3, KEY))[:, 0]
    assert 0 <= bounded[0] < bounded[-1] <= 1
    assert (np.diff(bounded) >= 0).all()
    assert bounded.std() > 0.12


def test_weights_that_follow_the_class_vanish_and_others_stay():
    classes, is_light = np.arange(4000) % 2, np.arange(4000) % 5 == 0
    weights = np.where(classes, 1, 32) * np.where(is_light, 0.25, 1.0)
    weights[:2] = 0, 1e30
    bounded = bound_weights(weights, classes, 2, Accountant(3, KEY))
    assert np.array_equal(bounded, np.r_[0, 1, np.where(is_light, 0.25, 1)[2:]])
