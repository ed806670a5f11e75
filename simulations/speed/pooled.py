"""The baseline without any federation: one plain PyTorch loop over all parties' columns."""

import torch
from torch import nn

from simulations.speed.workload import Clock, Reading, Workload, accuracy


def pooled(workload: Workload, epochs: int, batch_size: int) -> list[Reading]:
    """Train with flwr_vfl's networks and optimiser until the goal, or for `epochs`."""
    clock, (targets, held_out) = Clock(), workload.targets
    inputs, validation = zip(*map(workload.inputs, workload.parties), strict=True)
    bottoms = [workload.bottom(*pair) for pair in zip(workload.parties, inputs, strict=True)]
    head = workload.head()
    optimizer = torch.optim.Adam(nn.ModuleList([*bottoms, head]).parameters(), 3e-3, fused=True)
    for epoch in range(epochs + 1):
        for batch in torch.randperm(len(targets)).split(batch_size) if epoch else ():
            blocks = [bottom(rows[batch]) for bottom, rows in zip(bottoms, inputs, strict=True)]
            optimizer.zero_grad()
            nn.functional.cross_entropy(head(torch.cat(blocks, 1)), targets[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            blocks = [bottom(rows) for bottom, rows in zip(bottoms, validation, strict=True)]
        if clock.read(accuracy(head, blocks, held_out)).accuracy >= workload.goal:
            break
    return clock.readings
