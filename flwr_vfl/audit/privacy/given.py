"""What each party has been given about the labels, from the label holder's store alone."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flwr_vfl.audit.section import Section, Verdict, render
from flwr_vfl.data.names import listing
from flwr_vfl.privacy.accountant import DELTA, composed
from flwr_vfl.store.layout import HolderStore
from flwr_vfl.strategies.ledger import read_ledger

_NOT_ATTACKED = "No attack was run, since that needs the parties' data."
_LARGE_EPSILON = 10


def audit_given(store: Path) -> Section:
    """Report every training that the store has had, whether or not its model is still there."""
    ledger = read_ledger(HolderStore(store))
    trainings = {party: list(ledger[party].values()) for party in sorted(ledger)}
    findings = {"trainings": trainings, "delta": DELTA, "skipped": [_NOT_ATTACKED]}
    verdicts = [_verdict(party, own) for party, own in trainings.items()]
    return Section("privacy", findings, render("given.html", **findings), verdicts)


def _verdict(party: str, trainings: Sequence[Mapping[str, Any]]) -> Verdict:
    clear = [training for training in trainings if training["gradient_epsilon"] is None]
    if bare := [training["name"] for training in clear if not training.get("label_epsilon")]:
        return Verdict(
            "bad",
            f"'{party}' could read the training labels of {listing(bare)}, whose gradient went in "
            "the clear. Train with the one-shot schedule and a gradient_epsilon from now on.",
        )
    if clear:
        largest = max(training["label_epsilon"] for training in clear)
        return Verdict(
            "caution",
            f"'{party}' could read randomised training labels in {len(clear)} training(s), at a "
            f"label_epsilon of up to {largest:g}. A gradient_epsilon would hide those too.",
        )
    total = composed(training["gradient_epsilon"] for training in trainings)
    total += sum(training.get("further_epsilon", 0) for training in trainings)
    return Verdict(
        "good" if total <= _LARGE_EPSILON else "caution",
        f"'{party}' has had only noisy sums, in {len(trainings)} training(s). If it followed the "
        f"protocol, they are together differentially private in each label at ε = {total:.3g}.",
    )
