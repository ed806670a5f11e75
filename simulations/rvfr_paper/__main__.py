"""Run the RVFR paper's experiments. Run the same command again to go on after an interruption."""

import argparse
import itertools
import logging
from pathlib import Path

from flwr_vfl.errors import VflError
from simulations.grid import RayTasks, run_grid
from simulations.rvfr_paper.nus_wide import load_nus_wide
from simulations.rvfr_paper.paper import METHODS, RECIPES, SETTINGS
from simulations.rvfr_paper.presets import PRESETS
from simulations.rvfr_paper.report import write_report
from simulations.rvfr_paper.samples import load_cifar
from simulations.rvfr_paper.trial import Cell, run_trial

_RUNS = ("clean", "backdoor")


def main(arguments: list[str] | None = None) -> None:
    """Run the cells that are missing, and report on all that there are."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", type=Path, help="a folder with cifar10.npz, or for torchvision")
    parser.add_argument("--download", action="store_true", help="fetch CIFAR-10 if it is missing")
    parser.add_argument("--nus", type=Path, help="a folder with NUS-WIDE's unpacked archives")
    parser.add_argument("--preset", choices=PRESETS, default="quick")
    parser.add_argument("--out", type=Path, default=Path("runs/rvfr-paper"))
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--runs", nargs="+", choices=_RUNS, default=_RUNS)
    parser.add_argument("--seeds", nargs="+", type=int, help="default: the preset's")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    RayTasks.add_arguments(parser)
    given = parser.parse_args(arguments)
    if not any(getattr(given, SETTINGS[name].data) for name in given.only):
        parser.error("name the folder of these settings' data, with --cifar or --nus")
    out = given.out.absolute() / given.preset
    try:
        for data in RECIPES:
            _run(data, given, out)
    except VflError as error:
        parser.exit(2, f"Error: {error}\n")
    print(f"\n{write_report(out)}\nThe tables and figures are in {out}")


def _run(data: str, given: argparse.Namespace, out: Path) -> None:
    folder, preset = getattr(given, data), PRESETS[given.preset]
    settings = [name for name in given.only if SETTINGS[name].data == data]
    if folder is None or not settings:
        return
    train, test = load_cifar(folder, given.download) if data == "cifar" else load_nus_wide(folder)
    choices = itertools.product(given.seeds or preset.seeds, settings, given.methods, given.runs)
    cells = (Cell(setting, method, run, seed) for seed, setting, method, run in choices)
    run_grid(
        run_trial,
        (train[: preset.train_rows], test[: preset.test_rows]),
        {cell.name: (cell, preset, out / "models", given.device) for cell in cells},
        out / "results",
        RayTasks.from_arguments(given),
    )


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.WARNING)
    main()
