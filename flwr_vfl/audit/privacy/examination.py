"""Run every attack on a case, within a budget that its parties share, and collect the figures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from flwr_vfl.attacks.unsplit import UnSplit
from flwr_vfl.audit.privacy import active, passive
from flwr_vfl.audit.privacy.budgets import compare_budgets
from flwr_vfl.audit.privacy.cases import Case
from flwr_vfl.audit.privacy.false_codes import MANY_SCORES, code_attacks
from flwr_vfl.audit.privacy.labels import KNOWN_PER_CLASS, infer_labels
from flwr_vfl.audit.privacy.replay import Replay, replay, rounds_allowed
from flwr_vfl.audit.privacy.scores import LINEUP, Leak
from flwr_vfl.audit.privacy.subjects import Subject
from flwr_vfl.clients.bottom import exposure_warning, rotation_position
from flwr_vfl.clients.settings import PRESETS
from flwr_vfl.devices import DeviceName
from flwr_vfl.errors import VflError
from flwr_vfl.log import logger
from flwr_vfl.privacy.noise import gaussian_epsilon

KNOWN_ROWS = 500
DELTA = 1e-5
CURRENT = "current"
# In all, and the least for one party.
_STEPS = {"fsha": (800, 100), "unsplit": (900, 150), "steering": (30, 8)}

Attacker = Literal["no data", "known rows", "cheating", "insistent"]


@dataclass(frozen=True)
class Attack:
    """How the report names an attack, and what its label holder knows and does."""

    title: str
    attacker: Attacker
    knew: str


ATTACKS = {
    "unsplit": Attack("UnSplit", "no data", "the bottom's layers"),
    "known-weights": Attack("Known weights", "no data", "the initial weights, not the rotation"),
    "known-pairs": Attack("Known pairs", "known rows", "some rows; sees the whole training"),
    "stored-model": Attack(
        "Known pairs, trained model", "known rows", "some rows; sees one prediction"
    ),
    "gram": Attack("Gram probe", "cheating", f"{active.PROBES} rows; sends false gradients"),
    "steering": Attack("Steering", "cheating", "some rows; sends false gradients"),
    "fsha": Attack("FSHA", "cheating", "similar rows; sends false gradients"),
    "fsha-labels": Attack(
        "FSHA with labels", "cheating", "similar rows and their labels; sends false gradients"
    ),
    "false-sums": Attack("False sums", "cheating", "some rows; encrypts a false gradient"),
    "false-gradient": Attack("False gradient", "cheating", "some rows; sends it in the clear"),
    "many-scores": Attack(
        "False gradient, many scores", "insistent", f"some rows; claims {MANY_SCORES} targets"
    ),
    "retraining": Attack(
        "False sums, retrained", "insistent", "some rows; trains as often as a month allows"
    ),
}


class Examination:
    """One audit's attacks. One that cannot run is reported, and the others go on.

    Attributes
    ----------
    leaks : dict
        After `run`, by party and attack, what was rebuilt under the party's own settings.
    """

    def __init__(self, case: Case, device: DeviceName) -> None:
        self._case, self._device, self._skipped = case, device, list(case.skipped)
        self._steps = {
            name: max(total // max(1, len(case.subjects)), least)
            for name, (total, least) in _STEPS.items()
        }
        self._labelled = any(subject.labelled for subject in case.subjects)
        self._is_one_shot = case.keys.get("schedule") == "one-shot"
        self.leaks: dict[str, dict[str, Leak]] = {subject.name: {} for subject in case.subjects}

    def run(self) -> dict[str, Any]:
        """Return the findings as JSON."""
        subjects, own = self._case.subjects, None
        findings: dict[str, Any] = {"metric": None, "presets": {}, "labels": None, "budgets": None}
        if subjects:
            logger.info("Training a copy to attack")
            with self._noting("A copy of the training"):
                own = replay([subject.uncapped() for subject in subjects], self._case.keys)
        findings["parties"] = {subject.name: self._party(subject, own) for subject in subjects}
        if own is not None:
            metric = next((m for m in ("auc", "r2", "accuracy") if m in own.test), None)
            findings["metric"] = metric = metric if self._labelled else None
            if not all(subject.has_levels for subject in subjects):
                findings["presets"] = self._presets(own, metric)
            if self._labelled:
                findings["labels"] = self._labels(own)
            if self._labelled and self._is_one_shot:
                with self._noting("The comparison of values of gradient_epsilon"):
                    findings["budgets"] = compare_budgets(self._case, own, metric)
        return findings | {"steps": self._steps, "skipped": self._skipped}

    def _party(self, subject: Subject, own: Replay | None) -> dict[str, Any]:
        logger.info("Rebuilding the rows of '%s'", subject.name)
        leaks, settings, gram = self.leaks[subject.name], subject.settings, None
        attacks = self._attacks(subject, own)
        for name in ATTACKS:
            with self._noting(f"{ATTACKS[name].title} on '{subject.name}'"):
                if name == "gram" and subject.accepts_batches:
                    leaks[name], gram = active.probe(subject, self._device)
                elif name in attacks:
                    leaks[name] = attacks[name]()
        known, victims = passive.known_and_victims(len(subject), KNOWN_ROWS)
        epsilon = None
        if settings.noise and settings.clip and settings.max_versions:
            epsilon = gaussian_epsilon(settings.clip, settings.noise, settings.max_versions, DELTA)
        return {
            "rows": len(subject),
            "known_rows": len(known),
            "rotation": rotation_position(settings) if subject.has_bottom else None,
            "warning": exposure_warning(subject.architecture()) if subject.has_bottom else None,
            "limits": subject.limits,
            "epsilon": epsilon,
            "gram_correlation": gram,
            "baselines": _figures(subject.scorer.baselines(victims)),
            "attacks": _figures(leaks),
        }

    def _attacks(self, subject: Subject, own: Replay | None) -> dict[str, Callable[[], Leak]]:
        device, steps = self._device, self._steps
        if subject.has_levels:
            attacks = code_attacks(subject, KNOWN_ROWS, device)
        else:
            hijack = partial(active.hijack, subject, steps["fsha"], device=device)
            attacks = {"steering": lambda: self._steer(subject)}
            if subject.labelled:
                attacks["fsha-labels"] = lambda: hijack(conditioned=True)
            # Each round of an estimator fits whole models, so it gets only the stronger variant.
            if subject.has_bottom or not subject.labelled:
                attacks["fsha"] = lambda: hijack(conditioned=False)
        if model := self._case.models.get(subject.name):
            attacks["stored-model"] = lambda: passive.stored_model(
                subject, model, KNOWN_ROWS, device
            )
        if own is not None:
            capture = own.captures[subject.name]
            attacks["known-pairs"] = lambda: passive.known_pairs(capture, KNOWN_ROWS, device)
            # These two invert a network from its embeddings, and scores or trees give them neither.
            if subject.has_bottom and not self._is_one_shot:
                unsplit = UnSplit(steps=steps["unsplit"], device=device)
                attacks["unsplit"] = lambda: passive.unsplit(capture, unsplit, LINEUP)
                attacks["known-weights"] = lambda: passive.known_weights(capture, device)
        return attacks

    def _steer(self, subject: Subject) -> Leak:
        return active.steer(subject, KNOWN_ROWS, self._steps["steering"], self._device)

    def _presets(self, own: Replay, metric: str | None) -> dict[str, Any]:
        """Return the score and the leaks with every party on each preset, and as they are now."""
        subjects, keys = self._case.subjects, self._case.keys
        now: dict[str, Any] = {"score": own.test.get(metric or ""), "is_current": True}
        now["parties"] = {
            name: _figures({key: leaks[key] for key in ("known-pairs", "steering") if key in leaks})
            for name, leaks in self.leaks.items()
        }
        presets: dict[str, Any] = {}
        for preset in PRESETS:
            changed = [subject.changed(privacy=preset) for subject in subjects]
            if all(a.limits == b.limits for a, b in zip(subjects, changed, strict=True)):
                presets[preset] = now
                continue
            logger.info("Trying the preset '%s'", preset)
            with self._noting(f"The preset '{preset}'"):
                rounds = rounds_allowed(changed, keys["rounds"])
                schedule = "one-shot" if self._is_one_shot else "epoch"
                copy = replay(changed, keys | {"schedule": schedule, "rounds": rounds})
                parties = {}
                for name, capture in copy.captures.items():
                    leaks = {"known-pairs": passive.known_pairs(capture, KNOWN_ROWS, self._device)}
                    if preset == "strict" and not capture.subject.has_levels:
                        leaks["steering"] = self._steer(capture.subject)
                    parties[name] = _figures(leaks)
                score = copy.test.get(metric or "")
                presets[preset] = {"score": score, "is_current": False, "parties": parties}
        return presets if any(row is now for row in presets.values()) else {CURRENT: now} | presets

    def _labels(self, own: Replay) -> dict[str, Any]:
        logger.info("Inferring the labels")
        keys, parties = self._case.keys, {}
        for name, capture in own.captures.items():
            if capture.sums is None:
                with self._noting(f"Label inference by '{name}'"):
                    parties[name] = infer_labels(capture, keys["label_epsilon"], self._device)
        classes = max(int(subject.classes.max()) for subject in self._case.subjects) + 1
        return {
            "metric": "auc" if classes == 2 else "accuracy",
            "is_regression": keys["task"] == "regression",
            "epsilon": keys["label_epsilon"],
            "known_per_class": KNOWN_PER_CLASS,
            "parties": parties,
        }

    @contextmanager
    def _noting(self, what: str) -> Iterator[None]:
        try:
            yield
        except (VflError, RuntimeError) as error:
            # Torch raises the second for a user's bottom that an attack cannot differentiate.
            self._skipped.append(f"{what} could not be run. {error}")


def _figures(leaks: dict[str, Leak]) -> dict[str, Any]:
    return {name: leak.figures() for name, leak in leaks.items()}
