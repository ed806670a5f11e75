"""Bytes and test accuracy of default trainings under each encoding."""

from statistics import mean
from typing import get_args

from flwr_vfl.model_settings import StrategySettings
from flwr_vfl.protocol.encoding import Encoding
from simulations.federations import arguments, federation, print_row, trained

_DEFAULT = StrategySettings.model_fields["wire"].default


def main() -> None:
    """Run the benchmark."""
    parser, wires = arguments(__doc__, ["mnist4"]), get_args(Encoding)
    parser.add_argument("--wires", nargs="+", default=wires, choices=wires)
    options = parser.parse_args()
    print_row(["data", "wire", "MB", "MB per exchange", "accuracy", "by seed"])
    for name in options.only:
        keys = federation(options.data, name)
        for wire in options.wires:
            # The accuracy benchmark trains the default's models under the same names.
            stem = f"{name}-rvfr" if wire == _DEFAULT else f"{name}-rvfr-{wire}"
            runs = [
                trained(options.work / f"{stem}-{seed}", keys, wire=wire, seed=seed)
                for seed in options.seeds
            ]
            sizes = [run["bytes"] / 1e6 for run in runs]
            each = sum(sizes) / sum(run["exchanges"] for run in runs)
            scores = [100 * run["test"]["accuracy"] for run in runs]
            figures = (f"{figure:.2f}" for figure in (mean(sizes), each, mean(scores)))
            print_row([name, wire, *figures, ", ".join(f"{score:.2f}" for score in scores)])


if __name__ == "__main__":
    main()
