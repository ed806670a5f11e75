import numpy as np
import pandas as pd
import pytest
import torch

from flwr_vfl.attacks.label_inference import posterior
from flwr_vfl.audit.privacy.labels import infer_labels
from flwr_vfl.audit.privacy.subjects import Subject
from flwr_vfl.clients.settings import PartySettings
from flwr_vfl.data.sources.reading import read_table
from simulations.privacy.clients import trained

ROWS = 2000


def inferred(shares, epsilon):
    """Attack as a party whose columns say little about the labels."""
    rng = np.random.default_rng(0)
    labels = rng.choice(len(shares), ROWS, p=shares)
    columns = {"weak": 0.5 * labels + rng.normal(size=ROWS), "noise": rng.normal(size=ROWS)}
    frame, party = (
        pd.DataFrame({"id": [f"{i:04d}" for i in range(ROWS)]} | columns),
        PartySettings(levels="off"),
    )
    subject = Subject("a", party, read_table(frame, party), torch.from_numpy(labels))
    return infer_labels(trained(subject, 3, 0, "cpu", label_epsilon=epsilon), epsilon, "cpu")


@pytest.mark.slow
def test_direction_and_norm_give_unprotected_labels_away():
    scores = inferred([0.8, 0.2], None)
    assert scores["direction"] > 0.98
    assert scores["norm"] > 0.9
    assert scores["features"] < 0.7


@pytest.mark.slow
def test_direction_tells_several_classes_apart():
    scores = inferred([0.25] * 4, None)
    assert scores["direction"] > 0.9 > 0.5 > scores["features"]


@pytest.mark.slow
def test_flipped_labels_hold_every_attack_to_what_they_allow():
    scores = inferred([0.7, 0.3], 1.0)
    assert scores["features"] < scores["direction"] < scores["combined"]
    assert max(scores[attack] for attack in ("direction", "norm", "combined", "confidence")) < (
        scores["allowed"] + 0.02
    )
    assert scores["allowed"] < 0.82


def test_a_flipped_label_moves_the_odds_by_exp_epsilon():
    after = posterior(torch.tensor([[0.8, 0.2]] * 2), torch.tensor([0, 1]), np.log(2))
    assert (after[:, 1] / after[:, 0]).tolist() == pytest.approx([0.125, 0.5])
