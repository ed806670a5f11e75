"""CPU time and peak memory of turning a generated event log into features."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

_EVENTS_PER_ID, _BLOCK = 50, 100_000
_SHOPS = np.array(["food", "fuel", "travel", "toys", "books", "rent", "cash", "other"])


def write_log(file: Path, events: int) -> None:
    """Write two years of purchases in no order. Nearly every time differs from all others."""
    generator = np.random.default_rng(0)

    def block() -> pa.Table:
        ids = generator.integers(0, events // _EVENTS_PER_ID, _BLOCK)
        seconds = generator.integers(0, 730 * 86400, _BLOCK).astype("timedelta64[s]")
        return pa.table(
            {
                "id": [f"C{id_:08d}" for id_ in ids.tolist()],
                "at": np.datetime64("2023-07-01") + seconds,
                "amount": generator.lognormal(3, 1, _BLOCK).round(2),
                "shop": generator.choice(_SHOPS, _BLOCK),
            }
        )

    with pyarrow.csv.CSVWriter(file, block().schema) as writer:
        for _ in range(events // _BLOCK):
            writer.write(block())


def main() -> None:
    """Run ``flwr-vfl check``, which reads, fits and transforms, in a process of its own."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", nargs="*", type=int, default=[1_000_000, 10_000_000])
    print("| events | file MB | CPU seconds | peak GB |")
    for events in parser.parse_args().events:
        with tempfile.TemporaryDirectory() as folder:
            write_log(file := Path(folder, "log.csv"), events)
            command = [sys.executable, "-m", "flwr_vfl.cli", "check", str(file)]
            command += ["--set=time=at", "--set=until=2025-06-01"]
            with subprocess.Popen(command, stdout=sys.stderr) as process:
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit(f"Reading {events:,} events failed.")
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
            size, seconds = file.stat().st_size / 1e6, usage.ru_utime + usage.ru_stime
            print(f"| {events:,} | {size:.0f} | {seconds:.0f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
