"""Attack the benchmark federations, and print the results as Markdown tables."""

from simulations.federations import arguments
from simulations.robustness.backdoors import backdoors
from simulations.robustness.bench import Bench
from simulations.robustness.designs import designs
from simulations.robustness.predictions import collusion, images, skew, tables, three

EXPERIMENTS = {
    run.__name__: run for run in (images, tables, three, collusion, skew, backdoors, designs)
}

parser = arguments(__doc__, list(EXPERIMENTS))
parser.add_argument("--schedule", default="one-shot", choices=["one-shot", "epoch"])
options = parser.parse_args()
work = options.work if options.schedule == "one-shot" else options.work / options.schedule
for name in options.only:
    print(f"\n{EXPERIMENTS[name].__doc__}\n")
    EXPERIMENTS[name](Bench(options.data, work, options.seeds, options.schedule))
