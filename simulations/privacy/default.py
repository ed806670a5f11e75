"""What each side can learn of the other with no setting given."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from flwr_vfl.audit.privacy.cases import Case, job_case
from flwr_vfl.audit.privacy.examination import KNOWN_ROWS
from flwr_vfl.audit.privacy.false_codes import code_attacks
from flwr_vfl.audit.privacy.replay import replay
from flwr_vfl.audit.privacy.sums import read_packed, read_sums
from flwr_vfl.model_settings import StrategySettings
from simulations.federations import federation, trained
from simulations.privacy.bench import Bench, Figures, print_table

DATA_SETS = ("credit", "bank")
# The attacks on rows use fewer than this.
_SAMPLE_ROWS = 3000


def labels(bench: Bench) -> None:
    """Print the AUC with which each party ranks its training labels, and its model new rows."""

    def measure(name: str, seed: int) -> Figures:
        case, defaults = _case(bench, name), StrategySettings(target="y")
        keys = case.keys | defaults.model_dump(include={"validation_share", "test_share"})
        copy, figures = replay(case.subjects, keys | {"seed": seed}), Figures()
        for party, capture in copy.captures.items():
            found = read_sums(capture, noiseless=True)
            found["gain"] = found["attack"] - found["model"]
            found["noiseless gain"] = found["noiseless"] - found["model"]
            packed = read_packed(copy, party, keys["gradient_epsilon"])
            found |= {f"packed {key}": value for key, value in packed.items()}
            figures |= {f"{party}: {key}": value for key, value in found.items()}
        return figures

    for name in bench.chosen(*DATA_SETS):
        print_table(name, _by_party(bench.mean(f"default-labels/{name}", measure, name)))


def rows(bench: Bench) -> None:
    """Print the share of rows scored after training that each way of cheating identifies."""

    def measure(name: str, seed: int) -> Figures:
        figures = Figures()
        for whole in _case(bench, name).subjects:
            # Each seed has other known rows and victims.
            drawn = np.sort(np.random.default_rng(seed).permutation(len(whole))[:_SAMPLE_ROWS])
            subject = replace(whole, table=whole.table.take(drawn), classes=whole.classes[drawn])
            for attack, run in code_attacks(subject, KNOWN_ROWS, bench.device, seed).items():
                leak = run()
                figures[f"{subject.name}: {attack}"] = leak.identified
                figures[f"{subject.name}: its ceiling, {attack}"] = leak.ceiling
        return figures

    for name in bench.chosen(*DATA_SETS):
        print_table(name, _by_party(bench.mean(f"default-rows/{name}", measure, name)))


def _case(bench: Bench, name: str) -> Case:
    folder = bench.work / f"{name}-rvfr-0"
    trained(folder, federation(bench.data, name), seed=0)
    return job_case(folder, bench.device, most_rows=sys.maxsize)


def _by_party(figures: Figures) -> dict[str, Figures]:
    table: dict[str, dict[str, Any]] = {}
    for key, value in figures.items():
        if ": " in key:
            party, figure = key.split(": ")
            table.setdefault(figure, {})[party] = value
    return table
