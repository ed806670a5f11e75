"""What a party can read of the labels, from every gradient that it was sent."""

import torch
from torch import Tensor

from flwr_vfl.attacks.label_inference import LabelInference, posterior
from flwr_vfl.audit.privacy.passive import shuffled
from flwr_vfl.audit.privacy.replay import Capture
from flwr_vfl.devices import DeviceName
from flwr_vfl.errors import InputError

KNOWN_PER_CLASS = 25


def infer_labels(capture: Capture, epsilon: float | None, device: DeviceName) -> dict[str, float]:
    """Score label inference on the training rows: by AUC for two classes, or else by accuracy.

    Returns
    -------
    dict
        The attacks ``direction`` and ``norm``, and the yardstick ``features``: a model of the
        party's own columns that was fitted to the true labels. Under label protection also the
        attacks ``combined`` and, for two classes, ``confidence``; and the yardstick ``allowed``:
        that model joined with the flipped labels themselves.
    """
    chosen = shuffled(capture.transcript.train_rows)
    rows, attack = capture.rows[chosen], LabelInference(device=device)
    gradients, truth = capture.transcript.gradients(chosen), capture.subject.classes[rows]
    inputs, known = capture.subject.scorer.inputs[rows], _first_of_each_class(truth)
    taught, unknown = capture.taught[chosen], known < 0
    if taught.is_floating_point():
        # A regression's protected targets are centred on its median.
        taught = (taught[:, 0] > 0).long()
    if len(truth[unknown].unique()) < 2:
        raise InputError("All but one class have too few rows in the audit's sample.")
    scores = {
        "direction": attack.by_direction(gradients, known),
        "norm": attack.by_norm(gradients, known),
        "features": attack.from_features(
            inputs, truth, int(torch.maximum(truth, taught).max()) + 1
        ),
    }
    if epsilon is not None:
        scores["combined"] = attack.with_features(gradients, known, inputs, epsilon)
        if scores["combined"].shape[1] == 2:
            scores["confidence"] = attack.with_confidence(gradients, known, epsilon)
        scores["allowed"] = posterior(scores["features"], taught, epsilon)
    return {name: measure(score[unknown], truth[unknown]) for name, score in scores.items()}


def measure(scores: Tensor, truth: Tensor) -> float:
    """Return the AUC of `scores` ``[rows, 1 or 2]``, or with more columns their accuracy."""
    from sklearn.metrics import roc_auc_score

    if scores.shape[1] > 2:
        return float((scores.argmax(1) == truth).double().mean())
    if len(truth.unique()) < 2:
        raise InputError("One class has too few rows in the audit's sample.")
    return float(roc_auc_score(truth, scores[:, -1] - scores[:, :-1].sum(1)))


def _first_of_each_class(classes: Tensor) -> Tensor:
    """Return `classes` with -1 in all but a few rows of each, and in at least half of each."""
    known = torch.full_like(classes, -1)
    for label in classes.unique():
        rows = (classes == label).nonzero()[:, 0]
        known[rows[: min(KNOWN_PER_CLASS, (len(rows) + 1) // 2)]] = label
    return known
