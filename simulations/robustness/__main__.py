"""Attack the benchmark federations, and print the results as Markdown tables."""

from simulations.federations import arguments
from simulations.robustness.backdoors import backdoors
from simulations.robustness.bench import Bench
from simulations.robustness.predictions import images, tables, three

EXPERIMENTS = {run.__name__: run for run in (images, tables, three, backdoors)}

options = arguments(__doc__, list(EXPERIMENTS)).parse_args()
for name in options.only:
    print(f"\n{EXPERIMENTS[name].__doc__}\n")
    EXPERIMENTS[name](Bench(options.data, options.work, options.seeds))
