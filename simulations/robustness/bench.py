"""Trained models of the benchmark federations, ready to be attacked."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from flwr_vfl.audit.trials import Trial, held_out, refitted
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.model import ServerModel
from flwr_vfl.store.layout import JobFolder
from simulations.federations import federation, trained


@dataclass
class Target:
    """A model with its stored embeddings."""

    model: ServerModel
    data: Embedded
    rows: int = 5000
    # The adaptive attack costs a hundred times as much as the others.
    adaptive_rows: int = 1000

    def __post_init__(self) -> None:
        self.parties = list(self.model.manifest.weights)
        self.fixed, self.adaptive = (
            Trial(self.model, self.data, held_out(self.data, rows))
            for rows in (self.rows, self.adaptive_rows)
        )
        self.clean = self.fixed.score(self.fixed.clean)

    def attack(self, attack: str, liar: str) -> dict[str, float]:
        """Return what `Trial.run` does, with the headline figure as ``score``."""
        trial = self.adaptive if attack == "adaptive" else self.fixed
        result = trial.run(attack, [liar])
        if result.get("certificates_broken"):
            raise AssertionError(f"{attack} by {liar} changed a certified class")
        if result.get("outside_interval"):
            raise AssertionError(f"{attack} by {liar} left an interval")
        return result | {"score": trial.score(result)}


@dataclass
class Bench:
    """Where the data and the models lie."""

    data: Path
    work: Path
    seeds: list[int]

    def folder(self, name: str, variant: str, seed: int, **settings: Any) -> Path:
        """Return the folder of a model, trained if need be. `variant` is a defence or a label."""
        out = self.work / f"{name}-{variant}-{seed}"
        trained(out, federation(self.data, name), seed=seed, **settings or {"defense": variant})
        return out

    def target(self, name: str, variant: str, seed: int, **settings: Any) -> Target:
        """Return the model that `folder` gives."""
        own = JobFolder(self.folder(name, variant, seed, **settings)).holder.model("default").folder
        model = ServerModel.load(own)
        return Target(model, Embedded.load_sample(own, model.tensors["baseline"].device))

    def base(self, name: str, seed: int) -> str:
        """Return the default model, whose parties another training can keep."""
        return str(self.folder(name, "rvfr", seed))

    def keeping(self, name: str, variant: str, seed: int, **settings: Any) -> Target:
        """Return a model that keeps those of the `base`'s parties that it still has."""
        return self.target(name, variant, seed, base=self.base(name, seed), **settings)

    def undefended(self, name: str, seed: int) -> Target:
        """Return a model without a defence: a plain head on the default's stored sample."""
        defended = self.target(name, "rvfr", seed)
        return Target(refitted(defended.model, defended.data, "none"), defended.data)


def percent(shares: Iterable[float]) -> str:
    """Return the mean of `shares` in percent."""
    return f"{100 * mean(shares):.1f}"
