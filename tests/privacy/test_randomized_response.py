import math

import numpy as np
import pytest

from flwr_vfl.privacy.randomized_response import flip_labels, keep_probability

KEY = bytes(range(32))
IDS = [str(i) for i in range(20_000)]


def test_keep_probability_by_hand():
    assert keep_probability(2, math.log(3)) == pytest.approx(0.75)
    assert keep_probability(10, 0.0) == pytest.approx(0.1)
    assert keep_probability(10, 1000.0) == 1


@pytest.mark.parametrize("classes", [2, 4])
def test_the_truth_is_exp_epsilon_times_likelier_than_each_other_class(classes):
    labels = np.arange(len(IDS)) % classes
    flipped = flip_labels(labels, IDS, classes, 1.0, KEY)
    odds = np.ones((classes, classes)) + (math.e - 1) * np.eye(classes)
    seen = [np.bincount(flipped[labels == c]) * classes / len(IDS) for c in range(classes)]
    assert flipped.dtype == np.int64
    np.testing.assert_allclose(seen, odds / odds.sum(axis=1), atol=0.02)


def test_flips_follow_the_id_and_are_repeatable():
    labels = np.arange(len(IDS)) % 3
    flipped = flip_labels(labels, IDS, 3, 1.0, KEY)
    assert np.array_equal(flip_labels(labels[::-7], IDS[::-7], 3, 1, KEY), flipped[::-7])
    assert np.array_equal(flip_labels(flipped, IDS, 3, 1.0, KEY), flipped)


@pytest.mark.parametrize(("epsilon", "key"), [(1.0, bytes(32)), (1.01, KEY)])
def test_another_key_or_budget_flips_independently(epsilon, key):
    labels = np.zeros(len(IDS), dtype=np.int64)
    pair = flip_labels(labels, IDS, 2, 1.0, KEY), flip_labels(labels, IDS, 2, epsilon, key)
    assert abs(np.corrcoef(*pair)[0, 1]) < 0.03


def test_labels_outside_the_classes_are_refused():
    with pytest.raises(ValueError, match="from 0 to 1"):
        flip_labels(np.array([2]), ["a"], 2, 1.0, KEY)
