"""What the rotation costs a default model."""

from statistics import fmean

from simulations.federations import federation, trained
from simulations.privacy.bench import Bench, print_table

_VARIANTS = {"rvfr": "auto", "unrotated": "none"}


def run(bench: Bench) -> None:
    """Train with and without the rotation. The accuracy benchmark's models are used again."""
    rows = {}
    for name in bench.chosen("credit", "mnist4"):
        keys, scores = federation(bench.data, name) | {"device": bench.device}, {}
        for variant, rotation in _VARIANTS.items():
            keys["party"] = {"rotation": rotation}
            runs = [
                trained(bench.work / f"{name}-{variant}-{s}", keys, seed=s) for s in bench.seeds
            ]
            scores[rotation] = fmean(r["test"].get("auc", r["test"]["accuracy"]) for r in runs)
        rows[name] = scores | {"cost": scores["none"] - scores["auto"]}
    print_table("AUC or accuracy, by rotation", rows)
