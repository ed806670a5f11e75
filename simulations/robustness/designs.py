"""Other purifiers on the same quarantined embeddings of mnist4, and how long each takes."""

import time

import torch

from flwr_vfl.audit.trials import held_out, refitted
from flwr_vfl.data.labels.splitting import TRAIN
from flwr_vfl.model_settings import Defense
from simulations.federations import print_row
from simulations.robustness.bench import Bench, Target, percent
from simulations.robustness.predictions import ATTACKS

_DESIGNS: dict[str, tuple[Defense, dict[str, str]]] = {
    "quarantine alone": ("none", {}),
    "rvfr-paper": ("rvfr-paper", {}),
    "rvfr-converged": ("rvfr-converged", {}),
    "vflip": ("vflip", {}),
    "search alone": ("rvfr", {"overrule": "never"}),
    "default": ("rvfr", {}),
}
# Converged descent takes milliseconds a row, and the attacks need it hundreds of times.
_FITTED_ROWS, _ROWS, _ADAPTIVE_ROWS = 10_000, 1000, 200


def designs(bench: Bench) -> None:
    """Attack each design as the first party, with the first seed."""
    trained = bench.target("mnist4", "rvfr", bench.seeds[0])
    liar, split = trained.parties[0], trained.data.split
    data = trained.data[(split != TRAIN) | (torch.arange(len(split)) < _FITTED_ROWS)]
    print_row(["purifier", "clean", *ATTACKS, "microseconds a row"])
    for title, (defense, settings) in _DESIGNS.items():
        model, rows = refitted(trained.model, data, defense, **settings), held_out(data, _ROWS)
        target = Target(model, data, rows=_ROWS, adaptive_rows=_ADAPTIVE_ROWS)
        began = time.process_time()
        model.predict(rows.blocks, rows.mask)
        cost = 1e6 * (time.process_time() - began) / len(rows)
        scores = [target.clean, *(target.attack(attack, liar)["score"] for attack in ATTACKS)]
        print_row([title, *(percent([score]) for score in scores), f"{cost:.0f}"])
