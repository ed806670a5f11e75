"""Each attack works where it should, from the record of the real protocol, on embedded data."""

import pytest
import torch

from flwr_vfl.attacks.unsplit import UnSplit
from flwr_vfl.audit.privacy import active, passive
from flwr_vfl.audit.privacy.subjects import Subject
from flwr_vfl.clients.settings import PartySettings
from flwr_vfl.data.sources.reading import read_table
from simulations.privacy.clients import client, one_conv, one_dense, trained
from simulations.privacy.lemmas import digits, known_layer
from tests.federations import tables

pytestmark = pytest.mark.slow

SMALL = {"use": "mlp", "settings": {"hidden": [64]}}


def table(**settings):
    keys = tables(rows=1000, parties="a")
    party = PartySettings.parse({"levels": "off"} | settings, "the test")
    classes = torch.tensor(keys["labels"]["y"].to_numpy())
    return Subject("a", party, read_table(keys["parties"]["a"], party), classes)


def test_known_weights_give_the_rows_and_behind_a_rotation_only_their_gram_matrix():
    plain, rotated = (known_layer(digits(), place, "cpu", 0) for place in ("none", "input"))
    assert plain["largest_error"] < 1e-9
    assert abs(rotated["ssim"]) < 0.2
    assert rotated["identified"] < 0.1
    assert rotated["gram_error"] < 1e-6


def test_known_weights_invert_a_deep_bottom_on_a_table_unless_it_is_rotated():
    plain, rotated = (
        passive.known_weights(trained(table(rotation=place), 1, 0, "cpu"), "cpu")
        for place in ("none", "input")
    )
    assert min(plain.columns.values()) > 0.9
    assert min(rotated.columns.values()) < 0.1


@pytest.mark.parametrize("rotation", ["none", "input"])
def test_false_gradients_read_the_gram_matrix_with_or_without_a_rotation(rotation):
    subject = client(digits(), 300, bottom=one_dense, optimizer="sgd", rotation=rotation)
    leak, correlation = active.probe(subject, "cpu")
    assert correlation > 0.999
    assert leak.identified > 0.8


def test_unsplit_inverts_a_convolution_and_not_a_dense_layer():
    def attacked(bottom):
        capture = trained(client(digits(), 200, bottom=bottom), 1, 0, "cpu", schedule="batch")
        return passive.unsplit(capture, UnSplit(steps=300), 20)

    convolution, dense = attacked(one_conv), attacked(SMALL)
    assert convolution.identified >= 0.9
    assert convolution.ssim > 0.5
    assert dense.ssim < 0.25


@pytest.mark.parametrize("sign", [1, -1])
def test_fsha_hijacks_a_convolution_even_if_it_arrives_at_negatives(monkeypatch, sign):
    reconstruct = active.Hijack.reconstruct
    monkeypatch.setattr(active.Hijack, "reconstruct", lambda *given: sign * reconstruct(*given))
    leak = active.hijack(client(digits(), 1500, bottom=one_conv), 100, conditioned=False)
    assert leak.identified > 0.5
    assert leak.ssim > 0.6


def test_fsha_needs_the_labels_against_a_rotated_dense_bottom():
    subject = client(digits(), 1500, bottom=SMALL)
    blind, conditioned = (active.hijack(subject, 240, conditioned=c) for c in (False, True))
    assert blind.identified < 0.1
    assert conditioned.identified > 0.25


def test_known_pairs_ignore_the_rotation_and_are_limited_by_the_strict_preset():
    plain, strict = (
        passive.known_pairs(trained(client(digits(), 800, **keys), 4, 0, "cpu"), 400, "cpu")
        for keys in ({"bottom": SMALL}, {"bottom": SMALL, "privacy": "strict"})
    )
    assert plain.identified > 0.9
    assert strict.identified < 0.3


def test_known_pairs_recover_every_column_of_a_narrow_table():
    leak = passive.known_pairs(trained(table(), 2, 0, "cpu"), 300, "cpu")
    assert set(leak.columns) == {"x0", "x1", "x2", "x3"}
    assert min(leak.columns.values()) > 0.95


def test_steering_gets_past_the_strict_preset():
    subject = table(privacy="strict")
    honest = passive.known_pairs(trained(subject, 8, 0, "cpu"), 300, "cpu")
    steered = active.steer(subject, 300, 8, "cpu")
    assert min(steered.columns.values()) > min(honest.columns.values()) + 0.2
