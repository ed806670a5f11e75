"""Measure scorecards on the benchmark tables, and print the results as Markdown tables."""

from simulations.federations import arguments
from simulations.robustness.bench import Bench
from simulations.scorecards.accuracy import accuracy, federated

EXPERIMENTS = {run.__name__: run for run in (accuracy, federated)}

options = arguments(__doc__, list(EXPERIMENTS)).parse_args()
for name in options.only:
    print(f"\n{EXPERIMENTS[name].__doc__}\n")
    EXPERIMENTS[name](Bench(options.data, options.work, options.seeds))
