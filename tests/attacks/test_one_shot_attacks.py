"""Attacks on the default schedule work where it has no defence, and fail where it has."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from flwr_vfl.audit.privacy.false_codes import code_attacks
from flwr_vfl.audit.privacy.replay import class_labels, replay
from flwr_vfl.audit.privacy.subjects import Subject
from flwr_vfl.audit.privacy.sums import read_packed, read_sums
from flwr_vfl.clients.settings import PartySettings
from flwr_vfl.data.sources.reading import read_table

pytestmark = pytest.mark.slow


def party(rows, columns=3, **settings):
    """Return a party whose first column says a little about a class of one row in ten."""
    rng = np.random.default_rng(0)
    labels = rng.random(rows) < 0.1
    frame = pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x")
    frame = frame.assign(x0=frame["x0"] + labels, id=[f"{row:05d}" for row in range(rows)])
    settings = PartySettings(**settings)
    return Subject("a", settings, read_table(frame, settings), torch.from_numpy(labels).long())


def copy_of(subject, train, **keys):
    parts = dict(
        zip(("train", "test"), torch.arange(len(subject)).tensor_split([train]), strict=True)
    )
    return replay([subject], class_labels(subject, parts) | {"task": "binary"} | keys)


def test_sums_give_labels_away_without_noise_and_not_with_it(quick):
    subject = party(4000)
    noisy, nearly_exact = (
        read_sums(copy_of(subject, 1000, gradient_epsilon=epsilon).captures["a"], noiseless=True)
        for epsilon in (3, 100)
    )
    assert noisy["model"] > 0.7
    assert noisy["attack"] < noisy["model"] + 0.08
    assert noisy["noiseless"] > noisy["attack"]
    assert nearly_exact["noiseless"] > nearly_exact["linear"] > nearly_exact["model"] + 0.12


def test_packed_features_read_every_label_but_only_as_it_was_flipped(quick):
    subject = party(9000, columns=1)
    plain, flipped = (
        read_packed(copy_of(subject, 8900, label_epsilon=epsilon), "a", 3) for epsilon in (None, 1)
    )
    assert plain["read"] == 8900
    assert plain["attack"] > 0.999
    assert flipped["attack"] == pytest.approx(np.e / (1 + np.e), abs=0.03)


def test_packing_works_under_real_encryption(quick, monkeypatch):
    monkeypatch.setattr("flwr_vfl.protocol.sums._MOST_FEATURES", 64)
    copy = copy_of(party(1500, columns=1), 1400)
    copy.plan = replace(copy.plan, settings=copy.plan.settings.simulated(encrypts=True))
    found = read_packed(copy, "a", 3)
    assert 6 * 128 < found["read"] == found["capacity"] < 1400
    assert found["attack"] > 0.99


def test_levels_bound_one_false_score_and_not_more_scores_or_trainings(quick):
    found = {name: run() for name, run in code_attacks(party(1700), 300, "cpu").items()}
    for name in ("false-sums", "false-gradient"):
        assert 0.15 < found[name].identified <= found[name].ceiling <= 0.24
    assert found["many-scores"].identified > 0.5
    assert found["retraining"].identified > 0.9


def test_false_scores_identify_nearly_every_row_without_levels(quick):
    attacks = code_attacks(party(1000, levels="off"), 300, "cpu")
    assert attacks["many-scores"]().identified > 0.9


def test_a_party_that_names_its_limits_holds_against_any_claim(quick):
    attacks = code_attacks(party(600, levels=24, max_versions_per_month=1), 200, "cpu")
    assert "retraining" not in attacks
    assert attacks["many-scores"]().ceiling <= 0.24
