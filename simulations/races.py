"""Start two trainings into one folder at once, ten times. It exits with 1 if a race ends badly."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from flwr_vfl import predict
from simulations.federations import federation, print_row, trained


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with one folder per federation")
    keys, good = federation(parser.parse_args().data, "breast"), []
    command = [sys.executable, "-m", "flwr_vfl.cli", "train", f"--labels={keys['labels']}"]
    command += [
        f"--target={keys['target']}",
        *(f"--party={n}={f}" for n, f in keys["parties"].items()),
    ]
    print_row(["exit statuses", "a clear refusal", "the winner's model"])
    with tempfile.TemporaryDirectory() as work:
        for seed in (0, 1):
            trained(Path(work, f"alone-{seed}"), keys, seed=seed)
        for race in range(10):
            out = Path(work, str(race))
            rivals = [
                subprocess.Popen(
                    [*command, f"--out={out}", f"--seed={seed}"],
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    text=True,
                )
                for seed in (0, 1)
            ]
            errors = "".join(rival.communicate()[1] for rival in rivals)
            statuses = [rival.returncode for rival in rivals]
            is_clear = sorted(statuses) == [0, 2] and "Another training" in errors
            alone = Path(work, f"alone-{statuses.index(min(statuses))}")
            is_right = predict(out, keys["parties"]).equals(predict(alone, keys["parties"]))
            good.append(is_clear and is_right)
            print_row([statuses, is_clear, is_right])
    raise SystemExit(not all(good))


if __name__ == "__main__":
    main()
