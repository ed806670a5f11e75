"""Say in plain words what the parties can read of the labels, and what hiding them costs."""

from typing import Any

from flwr_vfl.audit.section import Level, Verdict
from flwr_vfl.models.task import METRIC_NAMES

Figures = dict[str, Any]

# Sampling alone moves a label attack this far from its yardstick.
_LABEL_MARGIN = 0.03
# How much better than new rows a party may rank its training labels.
_LITTLE, _MUCH = 0.05, 0.2
_CURE = "The default, the one-shot schedule with gradient_epsilon = 3, hides them."


def sums_verdict(findings: Figures) -> Verdict:
    """Judge what parties that follow the protocol read off their noisy sums."""
    lines, metric = findings["budgets"]["lines"], METRIC_NAMES[findings["labels"]["metric"]]
    now = next(line for line in lines if line["is_current"])
    gain, name = max((p["attack"] - p["model"], name) for name, p in now["parties"].items())
    level: Level = "good" if gain <= _LITTLE else "caution" if gain <= _MUCH else "bad"
    party, amount = (
        now["parties"][name],
        {"good": "little", "caution": "something", "bad": "much"}[level],
    )
    text = (
        f"At gradient_epsilon = {now['epsilon']:g}, a party that follows the protocol learns "
        f"{amount} about single labels. At worst '{name}' guesses its training labels with "
        f"{metric} {party['attack']:.2f}, where its own model reaches {party['model']:.2f} on new "
        "rows."
    )
    if level != "good":
        text += " More rows or a lower gradient_epsilon narrow that gap."
    if now["score"] is not None:
        text += (
            f" A copy's {METRIC_NAMES[findings['metric']]} is {now['score']:.3f}, against "
            f"{lines[-1]['score']:.3f} with a clear gradient."
        )
    return Verdict(level, text)


def packing_verdict(packed: Figures, labels: Figures) -> Verdict:
    """Judge what a party reads that asks for other sums than the protocol allows."""
    text = (
        f"A party that changes its code can read {packed['read']:,} of {packed['rows']:,} training "
        f"labels through the noise, with {METRIC_NAMES[labels['metric']]} {packed['attack']:.2f}, "
        "and the label holder cannot tell."
    )
    if epsilon := labels["epsilon"]:
        text += f" They are the labels as randomised at label_epsilon = {epsilon:g}."
        return Verdict("caution" if epsilon >= 3 else "good", text)
    advice = "If a partner cannot be held to the protocol, set label_epsilon and check its cost."
    return Verdict("caution", f"{text} {advice}")


def gradient_verdict(labels: Figures) -> Verdict:
    """Judge what the parties read off gradients that they got in the clear."""
    metric, epsilon = METRIC_NAMES[labels["metric"]], labels["epsilon"]
    yardstick = "features" if epsilon is None else "allowed"
    excess, best, name = max(
        (scores[attack] - scores[yardstick], scores[attack], name)
        for name, scores in labels["parties"].items()
        for attack in ("direction", "norm", "combined", "confidence")
        if attack in scores
    )
    own = labels["parties"][name]["features"]
    figure = f"'{name}' reaches {metric} {best:.2f}, where its own columns give {own:.2f}"
    if epsilon is None:
        what = "the training labels"
        if labels["is_regression"]:
            what = "whether a training row's target is high or low"
        if excess <= _LABEL_MARGIN:
            text = f"Nothing stops the parties from inferring {what}, though here {figure}."
            return Verdict("caution", f"{text} {_CURE}")
        return Verdict("bad", f"The parties can read {what} off their gradients: {figure}. {_CURE}")
    if excess > _LABEL_MARGIN:
        return Verdict(
            "caution",
            f"The labels are flipped at ε = {epsilon:g}, but {figure}. A head that parties share "
            'tells each what the others\' columns suggest. defense = "rvfr" trains them apart.',
        )
    # At ε = 3 a flipped binary label is still right 19 times in 20.
    weak = epsilon >= 3
    return Verdict(
        "caution" if weak else "good",
        f"The labels are flipped at ε = {epsilon:g}, and no attack learnt more than the flipped "
        f"labels and a party's own columns tell: {figure}."
        + (" Few labels flip at this ε. Lower it to hide more." if weak else ""),
    )
