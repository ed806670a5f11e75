"""Train flwr_vfl's default networks in one plain PyTorch loop, and print the accuracy reached.

It imports nothing of flwr_vfl, so that its process pays for none of the library's imports.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

_WIDTH, _BATCH, _MOST_EPOCHS = 16, 256, 30


def networks(columns: list[int], classes: int) -> tuple[list[nn.Module], nn.Module]:
    """Return a bottom for each party with that many `columns`, and the head."""
    bottoms = [_dense(count, 256, 128, _WIDTH) for count in columns]
    return bottoms, _dense(_WIDTH * len(columns), 128, classes)


def _dense(*sizes: int) -> nn.Module:
    layers = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(sizes)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def _standardised(file: Path, ids: pd.Index, train: Tensor) -> Tensor:
    with np.load(file) as arrays:
        rows = torch.from_numpy(arrays["x"][pd.Index(arrays["id"]).get_indexer(ids)])
    rows = rows.flatten(1).float()
    spread, mean = torch.std_mean(rows[train])
    return rows.sub_(mean).div_(spread)


def train_pooled(labels: pd.DataFrame, parties: list[Path], goal: float) -> float:
    """Train until an epoch ends at the validation accuracy `goal`, and return the last accuracy."""
    targets = torch.tensor(pd.factorize(labels["label"], sort=True)[0])
    train, validation = (
        torch.tensor(np.flatnonzero(labels["split"] == part)) for part in ("train", "validation")
    )
    inputs = [_standardised(file, pd.Index(labels["id"]), train) for file in parties]
    bottoms, head = networks([rows.shape[1] for rows in inputs], int(targets.max()) + 1)
    optimizer = torch.optim.Adam(nn.ModuleList([*bottoms, head]).parameters(), 3e-3, fused=True)

    def scores(batch: Tensor) -> Tensor:
        blocks = [bottom(rows[batch]) for bottom, rows in zip(bottoms, inputs, strict=True)]
        logits: Tensor = head(torch.cat(blocks, 1))
        return logits

    for _ in range(_MOST_EPOCHS):
        for batch in train[torch.randperm(len(train))].split(_BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores(batch), targets[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            accuracy = float((scores(validation).argmax(1) == targets[validation]).double().mean())
        if accuracy >= goal:
            break
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path, help="a CSV file with id, label and split")
    parser.add_argument("parties", nargs="+", type=Path)
    parser.add_argument("--goal", type=float, required=True)
    parser.add_argument("--seed", type=int, required=True)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    table = pd.read_csv(options.labels, dtype={"id": str})
    print(train_pooled(table, options.parties, options.goal))
