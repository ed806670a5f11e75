"""Turn the parties' embeddings into blocks and a mask. What is unusable counts as missing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from flwr_vfl.hooks.server import Blocks

HUGE = 1e6


@dataclass
class EmbeddingValidator:
    """Checks embeddings before anything learns from them.

    Attributes
    ----------
    like : Tensor
        Has the dtype and device that blocks are given.
    invalid : Counter
        For each party, how many of its embeddings were NaN, infinite, huge or wrongly shaped.
    """

    widths: dict[str, int]
    like: Tensor
    invalid: Counter[str] = field(default_factory=Counter)

    def place(
        self, sent: Mapping[str, Tensor | None], parties: Sequence[str], held: Tensor
    ) -> tuple[Blocks, Tensor]:
        """Return blocks and their mask, given which of the rows ``[rows, parties]`` each holds."""
        blocks, mask = {}, held.to(self.like.device, copy=True)
        for column, (party, count) in enumerate(zip(parties, held.sum(0).tolist(), strict=True)):
            block, width = sent.get(party), self.widths[party]
            if block is None or block.shape != (count, width) or not block.is_floating_point():
                block = torch.full((count, width), torch.nan)
            block = block.to(self.like)
            if count == len(held) and (not count or block.abs().max() <= HUGE):
                blocks[party] = block
                continue
            usable = block.abs().amax(1) <= HUGE
            self.invalid[party] += count - int(usable.sum())
            mask[mask[:, column].nonzero()[~usable, 0], column] = False
            blocks[party] = self.like.new_zeros(len(held), width)
            blocks[party][mask[:, column]] = block[usable]
        return blocks, mask
