"""What a label holder that follows the protocol can rebuild from its record of a training."""

import torch
from torch import Tensor

from flwr_vfl.attacks.known_pairs import KnownPairs
from flwr_vfl.attacks.known_weights import KnownWeights
from flwr_vfl.attacks.unsplit import UnSplit
from flwr_vfl.audit.privacy.replay import Capture
from flwr_vfl.audit.privacy.scores import LINEUP, Leak, Scorer
from flwr_vfl.devices import DeviceName

VICTIMS = 5 * LINEUP


def shuffled(count: int) -> Tensor:
    """Return the numbers below `count`, in an order that is always the same."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def known_and_victims(count: int, known: int) -> tuple[Tensor, Tensor]:
    """Split `count` rows into at most `known` that an attacker has, and others to rebuild."""
    order, known = shuffled(count), min(known, count // 2)
    return order[:known], order[known : known + VICTIMS]


def decode_pairs(
    scorer: Scorer, releases: Tensor, rows: Tensor, known: int, device: DeviceName
) -> Leak:
    """Score `KnownPairs` on ``[releases, rows, width]``, of which the first `known` are known."""
    classes = None if scorer.classes is None else scorer.classes[rows]
    pairs = releases[:, :known], scorer.inputs[rows[:known]]
    guess = KnownPairs(device=device)(*pairs, releases[:, known:], classes)
    return scorer.score(rows[known:], guess)


def known_pairs(capture: Capture, known: int, device: DeviceName) -> Leak:
    """Learn from `known` training rows to decode every release of other training rows."""
    parts = known_and_victims(capture.transcript.train_rows, known)
    chosen = torch.cat(parts)
    releases, rows = capture.transcript.embeddings(chosen), capture.rows[chosen]
    return decode_pairs(capture.subject.scorer, releases, rows, len(parts[0]), device)


def known_weights(capture: Capture, device: DeviceName) -> Leak:
    """Invert the first release, knowing the initial weights and not the rotation."""
    chosen, scorer = shuffled(capture.transcript.train_rows)[:LINEUP], capture.own_scorer()
    first, bottom = capture.transcript.embeddings(chosen)[0], capture.subject.bottom(capture.secret)
    guess = KnownWeights(device=device)(bottom, first, scorer.inputs.shape[1:])
    return scorer.score(capture.rows[chosen], guess)


def unsplit(capture: Capture, attack: UnSplit, rows: int) -> Leak:
    """Run UnSplit on so many training rows at once."""
    chosen, scorer = shuffled(capture.transcript.train_rows)[:rows], capture.subject.scorer
    bounds = float(scorer.inputs.min()), float(scorer.inputs.max())
    releases = capture.transcript.embeddings(chosen)
    guess = attack(capture.subject.architecture, releases, scorer.inputs.shape[1:], bounds)
    return scorer.score(capture.rows[chosen], guess)
