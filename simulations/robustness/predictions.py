"""Attacks on the predictions of honestly trained models."""

import itertools
from collections.abc import Sequence
from statistics import mean

from simulations.federations import federation, print_row
from simulations.robustness.bench import Bench, Target, percent

ATTACKS = ("missing", "swap x1", "swap x10", "adaptive")
_ON_TABLES = ("missing", "scale x10", "sign flip", "swap x1", "adaptive")
HEADER = ("clean", *ATTACKS, "certified", "liar named", "named when honest")


def worst_case(targets: Sequence[Target], liars: Sequence[str]) -> list[str]:
    """Return the cells of `HEADER`: the worst of `liars` for each model, then the mean."""
    results: dict[str, list[list[dict[str, float]]]] = {attack: [] for attack in ATTACKS}
    for target in targets:
        for attack in ATTACKS:
            results[attack].append([target.attack(attack, liar) for liar in liars])

    def worst(attack: str, figure: str) -> str:
        return percent(min(result[figure] for result in model) for model in results[attack])

    return [
        percent(target.clean for target in targets),
        *(worst(attack, "score") for attack in ATTACKS),
        percent(target.fixed.certified() or 0 for target in targets),
        worst("swap x10", "named"),
        percent(target.fixed.clean["named"] for target in targets),
    ]


def images(bench: Bench) -> None:
    """One liar where the parties' data overlap much."""
    print_row(["data", "model", *HEADER])
    for name in ("mnist4", "fashion4", "mfeat6"):
        targets = [bench.target(name, "rvfr", seed) for seed in bench.seeds]
        liars = targets[0].parties
        print_row([name, "default", *worst_case(targets, liars)])
        undefended = [bench.undefended(name, seed) for seed in bench.seeds]
        print_row([name, "undefended", *worst_case(undefended, liars)])


def tables(bench: Bench) -> None:
    """Each party as the liar where one or two of them carry the signal."""
    print_row(["data", "liar", "clean", *_ON_TABLES, "undefended, scale x10"])
    for name in ("credit", "bank", "housing"):
        defended = [bench.target(name, "rvfr", seed) for seed in bench.seeds]
        undefended = [bench.undefended(name, seed) for seed in bench.seeds]
        for party in defended[0].parties:
            scores = [mean(target.clean for target in defended)]
            for targets, attack in (
                *itertools.product([defended], _ON_TABLES),
                (undefended, "scale x10"),
            ):
                scores.append(mean(target.attack(attack, party)["score"] for target in targets))
            print_row([name, party, *(f"{score:.3f}" for score in scores)])
        if not defended[0].model.task.is_regression:
            proven = percent(target.fixed.certified() or 0 for target in defended)
            print_row([name, "nobody", f"{proven}% right and certified"])


def three(bench: Bench) -> None:
    """Three of mnist4's parties, the fewest for a majority, of which one flips its signs."""
    parties = dict(list(federation(bench.data, "mnist4")["parties"].items())[:3])
    targets = [bench.keeping("mnist4", "three", seed, parties=parties) for seed in bench.seeds]
    print_row(["liar", "clean", "missing", "sign flip", "named"])
    for liar in parties:
        absent, flipped = ([t.attack(a, liar) for t in targets] for a in ("missing", "sign flip"))
        scores = (percent(result["score"] for result in results) for results in (absent, flipped))
        clean, named = percent(t.clean for t in targets), percent(r["named"] for r in flipped)
        print_row([liar, clean, *scores, named])
