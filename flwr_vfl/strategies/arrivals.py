"""Turn the parties' replies into blocks and a mask. What is unusable counts as missing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from flwr.app import Message
from torch import Tensor

from flwr_vfl.errors import PartyError
from flwr_vfl.protocol.matching import query_fields, read_handles
from flwr_vfl.protocol.messages import Embeddings, Match, Matches, Matching
from flwr_vfl.protocol.wire import unpack
from flwr_vfl.randomness import derive_key
from flwr_vfl.strategies.federation import Federation
from flwr_vfl.strategies.hooks import Blocks

HUGE = 1e6


def match_ids(
    federation: Federation, ids: Sequence[str], request: Match, matching: Matching, secret: bytes
) -> dict[str, tuple[Tensor, int]]:
    """Return for each party its handle of every id, or -1, and how many rows it has in all."""
    key = derive_key(secret, "matching", request.token)
    request = request.model_copy(update=query_fields(ids, matching, key))
    found = {}
    for party, message in federation.exchange(dict.fromkeys(federation.present, request)).items():
        try:
            reply = unpack(Matches, message.content)
            found[party] = read_handles(reply, len(ids), matching, key), reply.rows
        except ValueError as error:
            raise PartyError(
                f"The party '{party}' sent an invalid answer to the id matching. Run the same "
                "flwr_vfl on both sides.",
                party,
                "MALFORMED",
            ) from error
    return found


def read_embeddings(replies: Mapping[str, Message]) -> dict[str, Embeddings]:
    """Return the replies that are well formed."""
    valid = {}
    for party, message in replies.items():
        try:
            valid[party] = unpack(Embeddings, message.content)
        except ValueError:
            continue
    return valid


@dataclass
class Screen:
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
