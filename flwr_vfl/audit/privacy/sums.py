"""What a party can read of the labels from its noisy sums, by the protocol or against it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from flwr_vfl.attacks.packing import Packing
from flwr_vfl.attacks.projection import Floats, Projection
from flwr_vfl.audit.privacy.labels import measure
from flwr_vfl.audit.privacy.replay import Capture, Replay
from flwr_vfl.data.labels.splitting import TRAIN
from flwr_vfl.learners.kernel.model import KernelModel, SumsFit
from flwr_vfl.learners.kernel.posterior import VALUE_DEVIATION
from flwr_vfl.protocol.sums import GRADIENT_STEPS, SumsShape
from flwr_vfl.schedules.private_gradient import SETS, PrivateGradient

_NO_NOISE = 0.01


def read_sums(capture: Capture, *, noiseless: bool = False) -> dict[str, float]:
    """Attack as a party that follows the protocol. Scores are AUC, or accuracy with many classes.

    Returns
    -------
    dict
        ``model``: the party's own estimate on rows that it was not trained on. ``in_sample``,
        ``linear`` and ``logistic``: that estimate and the two `Projection` attacks on the training
        rows. ``attack``: the best of these. If asked for, ``noiseless``: the best projection of the
        same sums without their noise.
    """
    assert capture.sums is not None
    fit, transcript, classes = capture.sums, capture.transcript, capture.subject.classes
    model, count = fit.finish(), transcript.train_rows
    truth = classes[capture.rows[SumsShape(count, len(fit.base)).summed]]
    inputs = capture.own_scorer().inputs[capture.rows[count:]].numpy()
    expected = _expected(model, fit, fit.inputs)
    features = np.hstack([fit.measured(number, slice(None)) for number in range(SETS)])
    sums = np.vstack([fit.state[f"sums/{number}"] for number in range(SETS)])
    deviations = [fit.state[f"deviation/{n}"].repeat(fit.width(n)) for n in range(SETS)]
    residual = sums - features.T @ (expected - fit.base)
    view = Projection(features, residual, np.concatenate(deviations), expected)

    def scored(guess: Floats, labels: Tensor = truth) -> float:
        return measure(torch.from_numpy(guess if fit.loss == "softmax" else guess[:, :1]), labels)

    def attacks(view: Projection) -> dict[str, float]:
        variances = (expected * (1 - expected)).mean(1)
        if fit.loss == "squared":
            variances = np.full(len(expected), VALUE_DEVIATION**2)
        found = {"linear": scored(view.linear(variances))}
        return found | ({"logistic": scored(view.logistic())} if fit.loss == "logistic" else {})

    found = {"in_sample": scored(expected)} | attacks(view)
    found["attack"] = max(found.values())
    found["model"] = scored(_expected(model, fit, inputs), classes[capture.rows[count:]])
    if noiseless:
        steps = np.rint(GRADIENT_STEPS * fit.base) - transcript.integers.numpy()
        exact = features.T @ (steps / GRADIENT_STEPS - expected)
        without = replace(view, sums=exact, deviations=np.full(len(exact), _NO_NOISE))
        found["noiseless"] = max(attacks(without).values())
    return found


def read_gradient(capture: Capture, is_regression: bool) -> dict[str, float]:
    """Attack as a party that got the one-shot gradient in the clear."""
    chosen = torch.arange(capture.transcript.train_rows)
    guess = -capture.transcript.gradients(chosen)[0][:, : 1 if is_regression else None]
    return {"attack": measure(guess, capture.subject.classes[capture.rows[chosen]])}


def read_packed(copy: Replay, party: str, epsilon: float) -> dict[str, float]:
    """Run `Packing` against the label holder's own half of the sums. No column plays a part.

    Returns
    -------
    dict
        Of the party's training ``rows``, how many labels it ``read``, its ``attack`` score on
        those, and the ``capacity`` of one training.
    """
    plan, capture = copy.plan, copy.captures[party]
    rows = plan.overlap.of([party], TRAIN)
    holder = PrivateGradient(plan, party, rows, epsilon)
    terms, is_binary = holder.terms(), not plan.task.is_regression and plan.label_weights is None
    attack = Packing(holder.shape, terms["base"], terms["deviations"][1:], is_binary)
    for number in range(SETS):
        asked = attack.ask(number, holder.request(holder.gradient))
        attack.read(number, holder.answer(number, *asked))
    guess = torch.from_numpy(attack.targets[:, : 1 if plan.task.is_regression else None])
    truth = capture.subject.classes[capture.rows[holder.shape.summed[: len(guess)]]]
    counts = {"rows": len(rows), "read": len(guess), "capacity": attack.capacity}
    return counts | {"attack": measure(guess, truth)}


def _expected(model: KernelModel, fit: SumsFit, inputs: Floats) -> Floats:
    """Return the targets that `model` expects, in the scale that they were summed in."""
    estimate = model.estimate(inputs, fit.loss)[0]
    return fit.base + VALUE_DEVIATION * estimate if fit.loss == "squared" else estimate
