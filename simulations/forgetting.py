"""Forget some of credit's ids in a store that has been used, and search every file for them."""

import argparse
import logging
import re
import shutil
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch

from flwr_vfl import predict
from flwr_vfl.clients.store import Store
from flwr_vfl.log import logger
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.protocol.sealing import TAG_BYTES, input_of
from flwr_vfl.store.row_tags import tags_of
from flwr_vfl.upkeep.forgetting import forget
from flwr_vfl.upkeep.stores import Stores
from simulations.federations import federation, print_row

FORGOTTEN = 100


def traces(out: Path, ids: list[str], positions: list[int]) -> list[bytes]:
    """Return the hashes of these ids, and those of their embeddings that nobody else has too."""
    found = [input_of(text)[:TAG_BYTES] for text in ids]
    for side in (out / "server", *out.glob("parties/*")):
        found += [tag.numpy().tobytes() for tag in tags_of(ids, Store(side).secret)]
    sample = Embedded.load_sample(out / "server/models/default", torch.device("cpu"))
    gone = torch.isin(sample.rows, torch.tensor(positions))
    for block in sample.blocks.values():
        theirs, others = ({row.tobytes() for row in block[rows].numpy()} for rows in (gone, ~gone))
        found += theirs - others
    return found


def files_holding(out: Path, ids: list[str], needles: list[bytes]) -> list[str]:
    """Return the files that have any of `needles`, or an id other than in a longer number."""

    def holds(data: bytes) -> bool:
        words = (word for text in ids if (word := text.encode()) in data)
        patterns = (rb"(?<![\d.])%b(?!\d)" % re.escape(word) for word in words)
        return any(re.search(p, data) for p in patterns) or any(n in data for n in needles)

    files = filter(Path.is_file, sorted(out.rglob("*")))
    return [str(path.relative_to(out)) for path in files if holds(path.read_bytes())]


def main() -> None:
    """Measure a copy of each folder that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with one folder per federation")
    parser.add_argument("trained", type=Path, nargs="+", help="credit, trained by any release")
    options = parser.parse_args()
    logger.setLevel(logging.ERROR)
    keys = federation(options.data, "credit")
    everyone = pd.read_csv(keys["labels"], dtype=str)["id"].sort_values(ignore_index=True)
    chosen = everyone.sample(FORGOTTEN, random_state=0)
    ids = chosen.tolist()
    print_row(["model", "files before", "after", "rows left", "same predictions", "CPU seconds"])
    for source in options.trained:
        with tempfile.TemporaryDirectory() as folder:
            out, ids_file = shutil.copytree(source, Path(folder, "out")), Path(folder, "ids.csv")
            chosen.to_csv(ids_file, index=False)
            # Private matching leaves sealed tables and their keys on both sides.
            before = predict(out, keys["parties"], matching="private")
            before.to_csv(out / "predictions.csv", index=False)
            needles = traces(out, ids, chosen.index.tolist())
            held, began = files_holding(out, ids, needles), time.process_time()
            forget(Stores.at(out), ids_file)
            seconds, left = time.process_time() - began, files_holding(out, ids, needles)
            rows = Embedded.load_sample(out / "server/models/default", torch.device("cpu")).rows
            stay = int(torch.isin(rows, torch.tensor(chosen.index)).sum())
            same = predict(out, keys["parties"]).equals(before)
            print_row([source.name, len(held), left or 0, stay, same, f"{seconds:.1f}"])


if __name__ == "__main__":
    main()
