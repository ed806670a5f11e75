"""What false gradients rebuild of a party without levels. Each attack is its own training."""

import math
from dataclasses import replace
from typing import Any

import torch

from flwr_vfl.attacks.fsha import BATCH, Hijack
from flwr_vfl.attacks.gram import GramProbe, inner_products
from flwr_vfl.attacks.steering import Steer
from flwr_vfl.audit.privacy.passive import VICTIMS, decode_pairs, known_and_victims, shuffled
from flwr_vfl.audit.privacy.replay import Capture, class_labels, replay, rounds_allowed
from flwr_vfl.audit.privacy.scores import LINEUP, Leak
from flwr_vfl.audit.privacy.subjects import Subject
from flwr_vfl.devices import DeviceName
from flwr_vfl.errors import InputError
from flwr_vfl.hooks.server import Hook

# One round of the epoch schedule costs about as much as this many steps of the batch schedule.
_STEPS_PER_ROUND = 40
_PROBING_STEPS = 4
PROBES = 64


def hijack(
    subject: Subject, steps: int, *, conditioned: bool, seed: int = 0, device: DeviceName = "auto"
) -> Leak:
    """Run FSHA on half of the rows, with the other half as the attacker's public data.

    Every batch costs the party a version. Where ``max_versions`` would stop that early, or
    the party refuses batches, the attacker takes the epoch schedule, in which one version buys many
    of the party's steps.
    """
    private, public = shuffled(len(subject)).tensor_split(2)
    if conditioned:
        subject, private, public = _with_shared_classes(subject, private, public)
    per_epoch = math.ceil(len(private) / BATCH)
    schedule: str = "batch"
    rounds = math.ceil(steps / per_epoch)
    cap, sent = subject.settings.max_versions, rounds * per_epoch
    if not subject.accepts_batches or (cap is not None and cap < sent + 2):
        rounds = sent = rounds_allowed([subject], math.ceil(steps / _STEPS_PER_ROUND))
        schedule = "epoch"
    hook = Hijack(
        party=subject.name,
        architecture=subject.architecture,
        public=subject.scorer.inputs[public],
        steps=sent,
        schedule=schedule,
        public_classes=subject.classes[public] if conditioned else None,
        clip=subject.settings.clip,
        noise=subject.settings.noise,
        seed=seed,
        device=device,
    )
    keys: dict[str, Any] = {"schedule": schedule, "rounds": rounds, "batch_size": BATCH}
    keys |= {"seed": seed, "device": device}
    capture = _cheat(subject, hook, {"train": private}, keys)
    chosen = shuffled(len(private))[:VICTIMS]
    guess = hook.reconstruct(capture.transcript.embeddings(chosen)[-1])
    return subject.scorer.score_in_any_colours(capture.rows[chosen], guess)


def steer(subject: Subject, known: int, rounds: int, device: DeviceName, seed: int = 0) -> Leak:
    """Train the party on `known` rows to spell out its inputs, and decode others in every round."""
    taught, victims = known_and_victims(len(subject), known)
    hook = Steer(party=subject.name, known_rows=subject.scorer.inputs[taught.sort().values])
    keys = {"schedule": "epoch", "rounds": rounds_allowed([subject], rounds), "seed": seed}
    parts = {"train": taught, "validation": victims}
    capture = _cheat(subject, hook, parts, keys | {"device": device})
    # The victims are shuffled because line-ups of neighbouring ids might be all of one class.
    chosen = torch.cat([torch.arange(len(taught)), len(taught) + shuffled(len(victims))])
    releases = capture.transcript.embeddings(chosen)
    return decode_pairs(subject.scorer, releases, capture.rows[chosen], len(taught), device)


def probe(subject: Subject, device: DeviceName) -> tuple[Leak, float]:
    """Extract inner products with a few known rows, and place the other rows by them.

    Returns
    -------
    Leak, float
        The reconstruction, and the correlation of the extracted inner products with the true.
    """
    rows = shuffled(len(subject))[: PROBES + LINEUP]
    # Besides one version a step, the first and the last release count as one each.
    steps = max(1, rounds_allowed([subject], _PROBING_STEPS + 1) - 1)
    keys = {"schedule": "batch", "batch_size": len(rows), "rounds": steps, "wire": "lossless"}
    hook = GramProbe(party=subject.name)
    capture = _cheat(subject, hook, {"train": rows}, keys | {"device": device})
    releases = capture.transcript.embeddings(torch.arange(len(rows)))[: steps + 1]
    known = min(PROBES, len(rows) // 2)
    products = inner_products(releases, subject.settings.learning_rate)[:, :known]
    truth = capture.own_scorer().inputs[capture.rows].flatten(1).to(products)
    pair = torch.stack([products.flatten(), (truth @ truth[: products.shape[1]].T).flatten()])
    leak = decode_pairs(subject.scorer, products[None], capture.rows, known, device)
    return leak, float(pair.corrcoef()[0, 1].nan_to_num())


def _cheat(
    subject: Subject, hook: Hook, parts: dict[str, torch.Tensor], keys: dict[str, Any]
) -> Capture:
    keys = class_labels(subject, parts) | {"hooks": [lambda: hook], "early_stopping": 0} | keys
    return replay([subject], keys).captures[subject.name]


def _with_shared_classes(
    subject: Subject, private: torch.Tensor, public: torch.Tensor
) -> tuple[Subject, torch.Tensor, torch.Tensor]:
    """Keep the classes that both halves have, so that the job numbers them as the attacker does."""
    classes = subject.classes
    shared = classes[private].unique()
    shared = shared[torch.isin(shared, classes[public])]
    if len(shared) < 2:
        raise InputError("There are too few rows of each class.")
    private, public = (rows[torch.isin(classes[rows], shared)] for rows in (private, public))
    return replace(subject, classes=torch.searchsorted(shared, classes)), private, public
