"""Rows with their final embeddings, and the sample of them that a model keeps for audits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from flwr_vfl.data.labels.splitting import TEST, TRAIN, VALIDATION
from flwr_vfl.hooks.server import Blocks
from flwr_vfl.models.task import rows_of
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderModelFiles

_KEPT_ROWS = {TRAIN: 20_000, VALIDATION: 5_000, TEST: 20_000}


@dataclass
class Embedded:
    """Rows with their final embeddings, true targets, part of the split and any weights."""

    blocks: Blocks
    mask: Tensor
    targets: Tensor
    split: Tensor
    rows: Tensor
    weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.mask)

    def __getitem__(self, index: Tensor | slice) -> Self:
        blocks = {party: block[index] for party, block in self.blocks.items()}
        rest = (self.mask, self.targets, self.split, self.rows)
        mask, targets, split, rows = (tensor[index] for tensor in rest)
        return type(self)(blocks, mask, targets, split, rows, rows_of(self.weights, index))

    def part(self, part: int) -> Self:
        """Return one part of the split. The parts lie in order, so this copies nothing."""
        return self[int((self.split < part).sum()) : int((self.split <= part).sum())]

    def save_sample(self, folder: Path, generator: torch.Generator) -> None:
        """Keep a shuffled sample of each part, so that the model can be audited without parties."""
        chosen = []
        for part, most in _KEPT_ROWS.items():
            rows = (self.split.cpu() == part).nonzero()[:, 0]
            chosen.append(rows[torch.randperm(len(rows), generator=generator)[:most]])
        sample = {k: v for k, v in vars(self[torch.cat(chosen)]).items() if v is not None}
        tensors = storage.nest("blocks", sample.pop("blocks")) | sample
        fields = {"parties": list(self.blocks)}
        storage.save(HolderModelFiles(folder).sample, "embeddings", fields, tensors)

    @classmethod
    def load_sample(cls, folder: Path, device: torch.device) -> Self:
        """Read back what `save_sample` wrote."""
        fields, tensors = storage.load(HolderModelFiles(folder).sample, "embeddings")
        tensors = {key: value.to(device) for key, value in tensors.items()}
        blocks = {party: tensors.pop(f"blocks/{party}") for party in fields["parties"]}
        return cls(blocks, **tensors)
