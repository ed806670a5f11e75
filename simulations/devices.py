"""Time one training on CUDA and on the CPU. It exits with 1 if their accuracies differ."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from flwr_vfl import VflError, train
from flwr_vfl.devices import choose_device
from simulations.federations import federation, print_row

_TOLERANCE = 0.01


def noisy_digits(count: int) -> dict[str, Any]:
    """Return a job of enlarged, noisy copies of scikit-learn's digits, in four quadrants."""
    from sklearn.datasets import load_digits

    digits, generator = load_digits(), np.random.default_rng(0)
    rows = generator.integers(len(digits.target), size=count)
    images = np.kron(digits.images[rows], np.ones((4, 4)))
    images = (images + generator.normal(0, 12, images.shape)).astype(np.float32)
    parties = {f"q{r}-{c}": images[:, r : r + 16, c : c + 16] for r in (0, 16) for c in (0, 16)}
    return {"labels": digits.target[rows], "target": "digit", "parties": parties}


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="use mnist4 from this folder")
    parser.add_argument("--devices", nargs="+", default=["cuda", "cpu"], choices=["cuda", "cpu"])
    parser.add_argument("--bottoms", nargs="+", default=["mlp", "cnn"])
    parser.add_argument("--rows", type=int, default=20_000, help="of the made-up images")
    parser.add_argument("--rounds", type=int, default=12)
    options, agree = parser.parse_args(), True
    try:
        for device in options.devices:
            choose_device(device)
    except VflError as error:
        raise SystemExit(str(error)) from None
    keys = federation(options.data, "mnist4") if options.data else noisy_digits(options.rows)
    keys |= {"rounds": options.rounds, "seed": 0}
    print_row(["bottom", "device", "test accuracy", "exchanges", "seconds"])
    for bottom in options.bottoms:
        scores = []
        for device in options.devices:
            with tempfile.TemporaryDirectory() as out:
                metrics = train(**keys, out=out, device=device, party={"bottom": bottom})
            scores.append(metrics["test"]["accuracy"])
            print_row(
                [bottom, device, f"{scores[-1]:.4f}", metrics["exchanges"], metrics["seconds"]]
            )
        agree &= max(scores) - min(scores) <= _TOLERANCE
    raise SystemExit(not agree)


if __name__ == "__main__":
    main()
