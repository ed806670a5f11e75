"""What a cheating label holder learns of rows that a party with levels scores after training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from flwr_vfl.attacks.known_pairs import KnownPairs
from flwr_vfl.attacks.spelling import Spell
from flwr_vfl.audit.privacy.passive import known_and_victims, shuffled
from flwr_vfl.audit.privacy.replay import replay
from flwr_vfl.audit.privacy.scores import Leak, identification, most_identifiable
from flwr_vfl.audit.privacy.subjects import Subject
from flwr_vfl.devices import DeviceName

# The fewest made-up targets that get the most levels, and the training rows that those need.
MANY_SCORES, _ROWS_FOR_LEVELS = 8, 1200
# The label holder draws the noise, so it can leave out nearly all of it.
_LITTLE_NOISE = 100
_MOST_TRAININGS = 4


@dataclass(frozen=True)
class Coded:
    """One false training's result, for the `rows` of a subject: the `known` ones, then the victims.

    Attributes
    ----------
    released, codes : Tensor
        ``[rows, scores]``, what the finished model sent, and what it was meant to send.
    """

    rows: Tensor
    known: int
    released: Tensor
    codes: Tensor


def code_attacks(
    subject: Subject, known: int, device: DeviceName, seed: int = 0
) -> dict[str, Callable[[], Leak]]:
    """Return by name each way to cheat, for a label holder that knows `known` rows."""
    limits = subject.settings
    caps = (limits.max_versions, limits.max_versions_per_month, _MOST_TRAININGS)
    trainings = min(cap for cap in caps if cap)

    @cache
    def coded(components: range, clear: bool) -> Coded:
        return teach_code(subject, known, components, clear=clear, seed=seed, device=device)

    def attack(*codes: range, clear: bool) -> Leak:
        return decode(subject, [coded(components, clear) for components in codes], device)

    each = (range(number, number + 1) for number in range(trainings))
    return {
        "false-sums": partial(attack, range(1), clear=False),
        "false-gradient": partial(attack, range(1), clear=True),
        "many-scores": partial(attack, range(MANY_SCORES), clear=True),
    } | ({"retraining": partial(attack, *each, clear=False)} if trainings > 1 else {})


def teach_code(
    subject: Subject, known: int, components: range, *, clear: bool, **keys: Any
) -> Coded:
    """Train the party to score rows by these `components`, from a `clear` gradient or from sums."""
    taught, victims = known_and_victims(len(subject), known)
    # A party places few levels on few rows. Unknown rows of almost no weight make up the number.
    spare = shuffled(len(subject))[len(taught) + len(victims) :]
    spare = spare[: _ROWS_FOR_LEVELS - len(taught) if clear and len(components) > 1 else 0]
    inputs, train = subject.scorer.inputs, torch.cat([taught, spare]).sort().values
    places = torch.searchsorted(train, taught)
    hook = Spell(
        party=subject.name, known_rows=inputs[taught], places=places, components=components
    )
    rows, targets = torch.cat([taught, victims]), [f"code {number}" for number in components]
    labels = pd.DataFrame(0.0, subject.table.ids[torch.cat([rows, spare]).numpy()], targets)
    labels.iloc[: len(taught)] = hook.code(inputs[taught]).double().numpy()
    counts = len(taught), len(victims), len(spare)
    labels["part"] = np.repeat(["train", "test", "train"], counts)
    if len(spare):
        labels["weight"], keys["weight"] = np.repeat([1, 1, 1e-6], counts), "weight"
    keys |= {"labels": labels.reset_index(names="id"), "target": targets, "split_column": "part"}
    keys |= {"task": "regression", "loss": "squared", "hooks": [lambda: hook]}
    keys |= {"gradient_epsilon": "off" if clear else _LITTLE_NOISE}
    capture = replay([subject], keys).captures[subject.name]
    chosen = torch.from_numpy(pd.Index(capture.rows.numpy()).get_indexer(rows.numpy()))
    released = capture.transcript.embeddings(chosen)[-1]
    return Coded(rows, len(taught), released, hook.code(inputs[rows]))


def decode(subject: Subject, trainings: Sequence[Coded], device: DeviceName) -> Leak:
    """Rebuild the victims from what all `trainings` released of them.

    To pick a victim from a line-up, the attacker compares either the rebuilt rows or the codes,
    whichever works better.
    """
    rows, known = trainings[0].rows, trainings[0].known
    released = torch.cat([training.released for training in trainings], 1)
    codes = torch.cat([training.codes for training in trainings], 1)
    inputs = subject.scorer.inputs[rows[:known]]
    truth = torch.cat([inputs.flatten(1), codes[:known]], 1)
    guess = KnownPairs(device=device)(released[None, :known], truth, released[None, known:])
    rebuilt, read = guess.tensor_split([-codes.shape[1]], 1)
    leak = subject.scorer.score(rows[known:], rebuilt.view(-1, *inputs.shape[1:]))
    by_codes = (identification(codes[known:], found) for found in (read, released[known:]))
    leak.identified = max(leak.identified, *by_codes)
    leak.ceiling = most_identifiable(released[known:])
    return leak
