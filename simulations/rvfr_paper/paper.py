"""What the paper states: its splits, models, training, attacks, baselines and results."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """One data set's line of Table 1, with the strengths of the backdoor and of the baselines."""

    title: str
    figure: int
    party: dict[str, Any]
    batch_size: int
    epochs: int
    target: str
    gain: float
    variance: float
    sparsity: float


@dataclass(frozen=True)
class Setting:
    """One way to cut a data set. The last party attacks, and the first one goes missing.

    Attributes
    ----------
    sizes : tuple of int
        Each party's rows of pixels, or columns.
    poisoned : int
        How many training images get the trigger. In NUS-WIDE, rows carry it by nature.
    epsilon : float
        FGSM's step: on pixels from 0 to 1, or on standardised columns.
    published : tuple of float
        Table 2's clean accuracies, in the order of `PAPER_METHODS`.
    """

    data: str
    sizes: tuple[int, ...]
    poisoned: int
    epsilon: float
    published: tuple[float, ...] = ()


_ONE_DENSE_LAYER = {"bottom": {"use": "mlp", "settings": {"hidden": []}}, "width": 32}
RECIPES = {
    "nus": Recipe("NUS-WIDE", 2, _ONE_DENSE_LAYER, 64, 200, "buildings", 10, 0.05, 0.999),
    "cifar": Recipe(
        "CIFAR-10", 3, {"bottom": "cnn", "width": 10}, 128, 100, "truck", 1, 1e-4, 0.95
    ),
}
SETTINGS = {
    "nus2": Setting("nus", (634, 1000), 0, 0.01, (87.37, 86.03, 86.50, 82.14)),
    "nus4": Setting("nus", (225, 409, 500, 500), 0, 0.1, (87.95, 86.56, 86.31, 81.17)),
    "cifar2": Setting("cifar", (16, 16), 600, 0.01, (60.36, 60.17, 54.04, 59.44)),
    "cifar3": Setting("cifar", (9, 10, 13), 100, 0.01),
}
PAPER_METHODS = {
    "vanilla": "vanilla",
    "laplace": "Laplace",
    "sparsify": "sparsification",
    "rvfr-paper": "the paper's RVFR",
}
METHODS = PAPER_METHODS | {"none": "ours, undefended", "rvfr": "our RVFR"}
