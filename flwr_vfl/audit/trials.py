"""Inference-time attacks on a model's stored embeddings. They need the server's folder alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from flwr_vfl.attacks.adaptive import AdaptiveAttack
from flwr_vfl.attacks.lies import Lie, Noise, Scale, SignFlip
from flwr_vfl.data.labels.splitting import TEST, TRAIN, VALIDATION
from flwr_vfl.heads.intervals import Interval
from flwr_vfl.hooks.party import PartyContext
from flwr_vfl.hooks.pipeline import Pipeline
from flwr_vfl.hooks.server import Blocks, masked
from flwr_vfl.model_settings import Defense
from flwr_vfl.models.task import weighted_mean
from flwr_vfl.plugins import Reference
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.hook_lists import build_hooks
from flwr_vfl.prediction.model import Outcome, ServerModel
from flwr_vfl.randomness import seeded
from flwr_vfl.strategies.frozen import fit_final

ATTACKS = ("missing", "sign flip", "scale x10", "noise", "swap x1", "swap x10", "adaptive")

_LIES: dict[str, Lie] = {"sign flip": SignFlip(), "scale x10": Scale(), "noise": Noise()}
_MOST_TARGETS = 10
_TRIES_TO_CHECK = 50_000
_ROUNDING = 1e-5


def refitted(
    model: ServerModel, data: Embedded, defense: Defense, **settings: object
) -> ServerModel:
    """Return a model with another defence and the default head, on the same frozen embeddings."""
    keys = {"defense": defense, "hooks": (), "head": Reference(use="mlp"), "max_influence": None}
    changed = model.settings.model_copy(update=keys | settings)
    with seeded(0):
        head = changed.build_head(model.manifest.blocks, model.task, model.tensors["baseline"])
    other = replace(model, settings=changed, head=head, pipeline=Pipeline(build_hooks(changed)))
    fit_final(other, data, b"audit", refit=True)
    return other


def held_out(data: Embedded, most: int | None = None) -> Embedded:
    """Return the test rows, or the validation rows if there are none; all, or up to `most`."""
    return (data.part(TEST) if len(data.part(TEST)) else data.part(VALIDATION))[:most]


class Trial:
    """Attacks on `model` over the held-out `rows`, by parties that know the rows of `data`."""

    def __init__(
        self, model: ServerModel, data: Embedded, rows: Embedded, *, certify: bool = False
    ) -> None:
        self.model, self.rows = model, rows
        self._known = data.part(TRAIN)
        # Asking for certificates changes no answer of a model that always overrules.
        self._certify = certify or (model.always_overrules and not model.task.is_regression)
        self._is_held = bool(model.tries()) and (self._certify or model.holds_to_levels)
        self._intervals: dict[tuple[str, ...], Interval | None] = {}
        clean = self._clean = self._predict(rows.blocks, rows.mask)
        self.clean = model.task.measure(clean.scores, rows.targets, rows.weights)
        self.clean["named"] = float(clean.suspects.any(1).double().mean())

    def run(self, attack: str, liars: Sequence[str]) -> dict[str, float]:
        """Return the scores under `attack`; of its variants, the one that hurts most.

        ``named`` is the share of rows on which every liar that holds the row was a suspect.
        ``certificates_broken`` counts rows that were certified, and whose class changed. For a
        model with intervals, ``outside_interval`` counts answers that left theirs, and
        ``at_an_end`` is the largest share of rows that reached one of its ends.
        """
        columns = torch.tensor([party in liars for party in self.rows.blocks])
        results, broken, gaps = [], [], []
        interval, checked = self._interval(liars), self._checked(liars)
        certified = interval.certified if interval else self._clean.certified
        for blocks, mask in self._variants(attack, liars, columns.to(self.rows.mask.device)):
            task, outcome = self.model.task, self._predict(blocks, mask)
            result = task.measure(outcome.scores, self.rows.targets, self.rows.weights)
            told = mask[:, columns]
            if told.any():
                named = (outcome.suspects[:, columns] | ~told).all(1)[told.any(1)]
                result["named"] = float(named.double().mean())
            if certified is not None:
                changed = (task.decide(outcome.scores) != task.decide(self._clean.scores))[checked]
                # On a row that already lacks other parties, these liars exceed the allowance.
                allowed = self.rows.mask[checked, ~columns].all(1) & certified
                broken += [int((changed & allowed).sum())]
            gaps += [self._gaps(outcome.scores, interval, checked)] if interval else []
            results.append(result)
        worst = min(results, key=self.score)
        if gaps:
            worst["outside_interval"] = int((torch.stack(gaps) < -_ROUNDING).sum())
            worst["at_an_end"] = float((torch.stack(gaps) < _ROUNDING).double().mean(1).max())
        tolerated = self.model.tolerated_liars or 0
        is_allowed = len(liars) <= tolerated and not {*liars} & {*self.model.trusted}
        return worst | {"certificates_broken": max(broken)} if broken and is_allowed else worst

    def certified(self) -> float | None:
        """Return the share of rows that are right and certified, if the model certifies."""
        rows, outcome = self.model.certify_cheaply(self.rows)
        proven = outcome.proven(self.model.task, rows.targets)
        return None if proven is None else float(weighted_mean(proven, rows.weights))

    def score(self, result: dict[str, float]) -> float:
        """Return the figure that sums `result` up."""
        return result.get(self.model.task.headline(result), 0.0)

    def _predict(self, blocks: Blocks, mask: Tensor) -> Outcome:
        return self.model.predict(blocks, mask, certify=self._certify, prove=False)

    def _checked(self, liars: Sequence[str]) -> slice:
        """Return the rows whose intervals are checked: all, unless they take too many tries."""
        tries = self._is_held and not self.model.has_points and self.model.tries(liars)
        return slice(_TRIES_TO_CHECK // tries if tries else None)

    def _interval(self, liars: Sequence[str]) -> Interval | None:
        """Return the honest rows' intervals against these `liars`, if the model keeps to any."""
        model, checked, key = self.model, self._checked(liars), tuple(liars)
        if key not in self._intervals and (model.has_points or self._is_held):
            rows, scores = self.rows[checked], self._clean.scores[checked]
            self._intervals[key] = model.interval(rows.blocks, rows.mask, scores, liars)
        return self._intervals.get(key)

    def _gaps(self, scores: Tensor, interval: Interval, checked: slice) -> Tensor:
        """Return how far inside the honest rows' `interval` the answers `scores` lie."""
        model, scores, honest = self.model, scores[checked], self._clean.scores[checked]
        answers = scores.double()[:, 0] if model.task.is_regression else scores.double().softmax(1)
        if model.task.kind == "multiclass":
            answers = answers.gather(1, honest.argmax(1, keepdim=True))
        answers = answers.reshape(len(answers), -1)[:, -1]
        return torch.minimum(answers - interval.low, interval.high - answers)

    def _variants(
        self, attack: str, liars: Sequence[str], columns: Tensor
    ) -> Iterator[tuple[Blocks, Tensor]]:
        blocks, mask = self.rows.blocks, self.rows.mask

        def sent(forged: Blocks) -> Blocks:
            return masked({p: (blocks | forged)[p].expand_as(blocks[p]) for p in blocks}, mask)

        if attack == "missing":
            yield masked(blocks, mask & ~columns), mask & ~columns
        elif attack == "adaptive":
            labels = self.rows.targets
            yield AdaptiveAttack(
                self.model, blocks, mask, labels, liars, certify=self._certify
            ).run()
        elif attack in _LIES:
            context = PartyContext("predict", (), torch.zeros(0))
            yield sent({p: _LIES[attack].forge(blocks[p], context) for p in liars}), mask
        else:
            scale, known = float(attack.removeprefix("swap x")), self._known
            strata = self.model.task.strata(known.targets)
            for target in strata.unique()[:_MOST_TARGETS]:
                rows = (strata == target) & known.mask[:, columns].all(1)
                if rows.any():
                    mean = {p: scale * known.blocks[p][rows].mean(0, keepdim=True) for p in liars}
                    yield sent(mean), mask
                    # A liar that knows it is held to its levels sends the nearest of them.
                    levels = self.model.levels
                    if scale == 1 and levels.values.keys() >= {*liars}:
                        yield sent({p: levels.nearest(p, mean[p]) for p in liars}), mask
