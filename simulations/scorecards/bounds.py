"""What `max_influence` lets a party do."""

from statistics import mean

from flwr_vfl.audit.scorecard import worst_case
from flwr_vfl.audit.trials import ATTACKS
from simulations.federations import print_row
from simulations.robustness.bench import Bench, percent

_TRUSTED = {"credit": "bureau", "bank": "calls"}


def influence(bench: Bench) -> None:
    """The exact worst case of one liar, with the strongest party trusted, beside our attacks."""
    header = ("clean", "exact worst case", "worst attack", "rows outside", "% of rows at an end")
    print_row(["data", "max_influence", *header])
    for name, trusted in _TRUSTED.items():
        for bound in (None, 0.25, 0.1):
            keys = {"scorecard": True, "trusted": [trusted], "max_influence": bound}
            keys |= {"gradient_epsilon": "off", "party": {"levels": 16}}
            targets = [bench.target(name, f"bound-{bound}", s, **keys) for s in bench.seeds]
            attacked = [
                [
                    target.fixed.run(attack, [party])
                    for party in target.parties
                    for attack in ATTACKS
                    if party != trusted
                ]
                for target in targets
            ]
            scores = (
                mean(target.clean for target in targets),
                mean(worst_case(target.model, target.fixed.rows) for target in targets),
                mean(min(result["auc"] for result in results) for results in attacked),
            )
            outside = sum(result["outside_interval"] for own in attacked for result in own)
            ends = percent(max(result["at_an_end"] for result in own) for own in attacked)
            print_row([name, bound, *(f"{score:.4f}" for score in scores), outside, ends])
