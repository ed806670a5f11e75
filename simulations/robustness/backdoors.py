"""Backdoors towards the digit 0 on mnist4, planted through the real protocol."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flwr_vfl import Job
from flwr_vfl.attacks.backdoors import Backdoor, ReservedLevel, Villain
from flwr_vfl.audit.backdoor_trial import BackdoorTrial
from flwr_vfl.audit.backdoors import BACKDOORS
from simulations.federations import federation, print_row, trained
from simulations.robustness.bench import Bench, percent

# A fainter pattern passes the alarm, so VILLAIN gets whichever works best against each model.
_BOOSTS = (1, 2, 4, 10)


def backdoors(bench: Bench) -> None:
    """Backdoors. Each seed has another party as the attacker."""
    print_row(
        [
            "attack",
            "seed",
            "attacker",
            "defence",
            "accuracy",
            "success",
            "with a party missing",
            "clean model's rate",
            "rows flagged",
        ]
    )
    for seed in bench.seeds:
        keys: dict[str, Any] = federation(bench.data, "mnist4") | {"seed": seed}
        base, parties = bench.folder("mnist4", "rvfr", seed), keys["parties"]
        own, absent = (sorted(parties)[(seed + shift) % len(parties)] for shift in (0, 1))
        clean = BackdoorTrial(Job.parse(keys | {"out": base}, "the benchmark"), 0).rate(base, {})
        # Under another name, so that it is trained anew and the others are kept.
        parties[attacker := f"armed-{own}"] = parties.pop(own)
        trial = BackdoorTrial(Job.parse(keys | {"out": bench.work}, "the benchmark"), 0)
        for title, kind in ({"reserved level": ReservedLevel} | BACKDOORS).items():
            # The trigger goes at the image's edge: in its centre, digits are white too.
            attack = kind(known=(), mirrored=own.endswith("w"))
            armed = keys | {
                "parties": trial.armed({attacker: attack}),
                "base": bench.base("mnist4", seed),
            }
            for defense in ("none", "rvfr"):
                out = bench.work / f"mnist4-{kind.__name__}-{defense}-{seed}"
                metrics = trained(out, armed, defense=defense)
                rates = [_success(trial, out, attack, attacker, gone) for gone in ([], [absent])]
                shares = (metrics["test"]["accuracy"], *rates, clean)
                flagged = metrics["parties"][attacker]["flagged_in_training"]
                print_row([title, seed, own, defense, *(percent([s]) for s in shares), flagged])


def _success(
    trial: BackdoorTrial, out: Path, attack: Backdoor, attacker: str, absent: Sequence[str]
) -> float:
    boosted = [Villain(known=(), boost=boost) for boost in _BOOSTS]
    variants: Sequence[Backdoor] = boosted if isinstance(attack, Villain) else [attack]
    return max(trial.rate(out, {attacker: variant}, absent) for variant in variants)
