"""Whether the audit tells what a partner is worth."""

import logging
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from flwr_vfl.audit.report import AuditSettings, audit
from flwr_vfl.log import logger
from flwr_vfl.store import storage
from simulations.federations import arguments, federation, print_row, trained


def with_worthless_partners(data: Path, own: str, seed: int) -> dict[str, Any]:
    """Return credit with the columns of `own` as the label holder's, their reseller, and noise."""
    keys = federation(data, "credit")
    labels = pd.read_csv(keys["labels"], dtype={"id": str})
    columns = pd.read_csv(keys["parties"].pop(own), dtype={"id": str})
    noise = pd.DataFrame(np.random.default_rng(seed).normal(size=(len(labels), 6)))
    keys["labels"] = labels.merge(columns, on="id")
    keys["parties"] |= {"noise": noise.add_prefix("x").assign(id=labels["id"]), "reseller": columns}
    return keys


def print_partners(keys: dict[str, Any], out: Path, seed: int) -> None:
    """Print the audit's two intervals for the bureau, the noise and the reseller."""
    trained(out, keys, seed=seed)
    began = time.process_time()
    audit(out, AuditSettings(only="performance"))
    seconds = time.process_time() - began
    parties = storage.load_json(out / "audit.json", "audit")["contributions"]["parties"]
    cells = [
        "{:+.4f} to {:+.4f}".format(*parties[party]["intervals"][figure])
        for party in ("bureau", "noise", "reseller")
        for figure in ("gain", "lost_without")
    ]
    print_row([out.name, *cells, f"{seconds:.0f}"])


def main() -> None:
    """Run the benchmark."""
    given = arguments(__doc__, ["profile", "bills", "payments"]).parse_args()
    logger.setLevel(logging.ERROR)
    print_row(["run", "bureau", "lost", "noise", "lost", "reseller", "lost", "CPU seconds"])
    for own in given.only:
        for seed in given.seeds:
            keys = with_worthless_partners(given.data, own, seed)
            print_partners(keys, given.work / f"partners-{own}-{seed}", seed)


if __name__ == "__main__":
    main()
