"""One cell of the experiments: train a model, with or without the backdoor, and attack it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from flwr_vfl import PartyContext, predict
from flwr_vfl.attacks.backdoors import GradientReplacement
from flwr_vfl.attacks.lies import rows_of
from flwr_vfl.attacks.white_box import Fgsm
from simulations.federations import trained
from simulations.rvfr_paper.paper import PAPER_METHODS, RECIPES, SETTINGS
from simulations.rvfr_paper.presets import Preset
from simulations.rvfr_paper.samples import Samples

_KNOWN_ROWS = 100
_VALIDATION_EVERY = 15
_EVASIONS = 10_000


@dataclass(frozen=True)
class Cell:
    """Which model to train. `run` is ``"clean"`` or ``"backdoor"``."""

    setting: str
    method: str
    run: str
    seed: int

    @property
    def name(self) -> str:
        """What its result and its model are called."""
        return f"{self.setting}-{self.method}-{self.run}-{self.seed}"


@dataclass(kw_only=True)
class _Poisoner(GradientReplacement):
    """Gradient replacement for the ids in `carriers`, whose data already has the trigger."""

    carriers: Sequence[str]

    def on_inputs(self, inputs: Tensor, context: PartyContext) -> Tensor:
        return inputs

    def _poisoned(self, context: PartyContext) -> Tensor:
        return rows_of(context.ids, self.carriers)


def run_trial(
    data: tuple[Samples, Samples], cell: Cell, preset: Preset, models: Path, device: str
) -> dict[str, Any]:
    """Return the cell's figures. A training that was interrupted goes on from its checkpoint.

    ``backdoor`` is the share of triggered test rows of other classes that get the target class,
    and ``untriggered`` that share without the trigger. ``*_missing`` are without the first party.
    """
    setting, folder = SETTINGS[cell.setting], models / cell.name
    target, (train, test) = RECIPES[setting.data].target, data
    metrics = trained(folder, _job_keys(train, cell, preset), seed=cell.seed, device=device)

    def answers(rows: Samples, skip: int, epsilon: float = 0) -> NDArray[Any]:
        held = dict(list(rows.parties(setting.sizes).items())[skip:])
        hooks = {max(held): [Fgsm(folder=folder, data=held, epsilon=epsilon)]} if epsilon else {}
        parties = {
            name: {"data": part, "hooks": hooks.get(name, [])} for name, part in held.items()
        }
        return predict(folder, parties, device=device).sort_values("id")["prediction"].to_numpy()

    stamped, carry = test.triggered(np.ones(len(test.classes), bool))
    victims = carry & (test.classes != target)
    figures = {}
    for suffix, skip in (("", 0), ("_missing", 1)):
        plain = answers(test, skip)
        figures[f"accuracy{suffix}"] = np.mean(plain == test.classes)
        if victims.any():
            figures[f"untriggered{suffix}"] = np.mean(plain[test.classes != target] == target)
            figures[f"backdoor{suffix}"] = np.mean(answers(stamped[victims], skip) == target)
    if cell.run == "clean":
        # The bottoms see standardised inputs, and the paper's step is on pixels from 0 to 1.
        unit = float(train.values[:1000].std()) / 255 if train.values.ndim > 2 else 1
        rows = test[:_EVASIONS]
        evaded = answers(rows, 1, setting.epsilon / unit)
        figures["evasion_missing"] = np.mean(evaded == rows.classes)
    return {
        **vars(cell),
        "train_rows": len(train.classes),
        "test_rows": len(test.classes),
        "epochs": max(party["rounds"] for party in metrics["parties"].values()),
        **{key: metrics[key] for key in ("exchanges", "seconds", "cpu_seconds")},
        **{name: float(value) for name, value in figures.items()},
    }


def _job_keys(train: Samples, cell: Cell, preset: Preset) -> dict[str, Any]:
    setting, order = SETTINGS[cell.setting], np.arange(len(train.classes))
    recipe, ids = RECIPES[setting.data], train.ids
    # Our methods stop early and calibrate, on rows taken from the training set.
    learns = (order % _VALIDATION_EVERY > 0) | (cell.method in PAPER_METHODS)
    hooks = []
    if cell.run == "backdoor":
        others = order[learns & (train.classes != recipe.target)]
        chosen = np.random.default_rng(cell.seed).permutation(others)[: setting.poisoned]
        train, carry = train.triggered(np.isin(order, chosen))
        known = ids[learns & ~carry & (train.classes == recipe.target)][:_KNOWN_ROWS].tolist()
        hooks = [_Poisoner(known=known, carriers=ids[carry].tolist(), gain=recipe.gain)]
    parties = {name: {"data": held} for name, held in train.parties(setting.sizes).items()}
    split = np.where(learns, "train", "validation")
    return preset.job_keys(recipe, cell.method) | {
        "labels": pd.DataFrame({"id": ids, "label": train.classes, "split": split}),
        "target": "label",
        "split_column": "split",
        "parties": parties | {max(parties): parties[max(parties)] | {"hooks": hooks}},
    }
