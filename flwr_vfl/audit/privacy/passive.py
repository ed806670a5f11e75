"""What a label holder that follows the protocol can rebuild from its record of a training."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

from flwr_vfl.attacks.known_pairs import KnownPairs
from flwr_vfl.attacks.known_weights import KnownWeights
from flwr_vfl.attacks.unsplit import UnSplit
from flwr_vfl.audit.privacy.replay import Capture
from flwr_vfl.audit.privacy.scores import LINEUP, Leak, Scorer
from flwr_vfl.audit.privacy.subjects import Subject
from flwr_vfl.clients.model import PartyModel, Record
from flwr_vfl.clients.store import Store
from flwr_vfl.data.features.preprocessing import Preprocessor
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


def stored_model(subject: Subject, folder: Path, known: int, device: DeviceName) -> Leak:
    """Learn from `known` rows to decode what the finished model in `folder` sends to predict."""
    parts = known_and_victims(len(subject), known)
    rows, (record, tensors) = torch.cat(parts), Record.load(folder)
    table = subject.table.take(rows.numpy())
    inputs = torch.from_numpy(Preprocessor.from_state(record.preprocessing).transform(table))
    # A store of its own, so that the party's log and its count of versions stay as they are.
    with tempfile.TemporaryDirectory(prefix="flwr-vfl-audit-") as scratch:
        model = PartyModel(record, subject.settings, Store(Path(scratch), bytes(32)))
        model.load_final(tensors)
        release = model.embed("predict", table.ids.tolist(), inputs).cpu()
    return decode_pairs(subject.scorer, release[None], rows, len(parts[0]), device)


def known_weights(capture: Capture, device: DeviceName) -> Leak:
    """Invert the first release, knowing the initial weights and not the rotation."""
    chosen, scorer = shuffled(capture.transcript.train_rows)[:LINEUP], capture.own_scorer()
    first = capture.transcript.embeddings(chosen)[0]
    bottom = capture.subject.bottom(capture.secret, scorer)
    guess = KnownWeights(device=device)(bottom, first, scorer.inputs.shape[1:])
    return scorer.score(capture.rows[chosen], guess)


def unsplit(capture: Capture, attack: UnSplit, rows: int) -> Leak:
    """Run UnSplit on so many training rows at once."""
    chosen, scorer = shuffled(capture.transcript.train_rows)[:rows], capture.subject.scorer
    bounds = float(scorer.inputs.min()), float(scorer.inputs.max())
    releases = capture.transcript.embeddings(chosen)
    guess = attack(capture.subject.architecture, releases, scorer.inputs.shape[1:], bounds)
    return scorer.score_in_any_colours(capture.rows[chosen], guess)
