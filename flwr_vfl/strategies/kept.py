"""A party whose half comes from an earlier model, as a team that is done before it starts."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from flwr_vfl.protocol.messages import Embeddings
from flwr_vfl.schedules.overlap import Overlap
from flwr_vfl.schedules.team import Progress, Team


@dataclass
class KeptFacts:
    """What the earlier model's manifest says of a party, and how many `rows` it had in all."""

    half: list[str]
    weights: str | None
    levels: int | None
    rows: int


@dataclass
class KeptRows:
    """What a kept party gave for the labelled rows.

    Attributes
    ----------
    held, embeddings : Tensor
        ``[rows]`` and ``[rows, width]``.
    usable : Tensor
        ``[rows]``, false where the final head must not be fitted on that row.
    """

    held: Tensor
    embeddings: Tensor
    usable: Tensor
    facts: KeptFacts


class KeptTeam(Team):
    """One kept party, which is sent no request. A checkpoint has its `given` rows."""

    given: KeptRows

    @property
    def present(self) -> list[str]:
        """Nobody."""
        return []

    def keep(self, given: KeptRows) -> None:
        """Take the party's rows, and be done."""
        self.given, self.progress = given, Progress(done=True)

    def receive(self, replies: Mapping[str, Embeddings]) -> None:
        """Ignore the replies, none of which is this party's."""

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the party's rows."""
        tensors = {k: v for k, v in vars(self.given).items() if isinstance(v, Tensor)}
        return asdict(self.given.facts), tensors

    def load_state(self, fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Restore what `state` returned."""
        self.keep(
            KeptRows(tensors["held"], tensors["embeddings"], tensors["usable"], KeptFacts(**fields))
        )


def with_kept(
    kept: Mapping[str, KeptRows], overlap: Overlap, replies: Mapping[str, Embeddings]
) -> tuple[Overlap, dict[str, Embeddings]]:
    """Return the rows to fit the final head on, and a reply to ``Finish`` about them from all."""
    usable = torch.stack([rows.usable for rows in kept.values()]).all(0)
    fitted = Overlap(overlap.split, {party: held & usable for party, held in overlap.held.items()})
    complete = dict(replies)
    for party, reply in replies.items():
        # A reply of another length is left as it is, and then counts as unusable.
        if reply.embeddings.shape[:1] == (rows := overlap.in_order([party])).shape:
            embeddings = reply.embeddings[usable[rows].to(reply.embeddings.device)]
            complete[party] = reply.model_copy(update={"embeddings": embeddings})
    for party, given in kept.items():
        embeddings = given.embeddings[fitted.in_order([party])]
        complete[party] = Embeddings(
            width=embeddings.shape[1],
            embeddings=embeddings,
            weights=given.facts.weights,
            levels=given.facts.levels,
        )
    return fitted, complete


def kept_notes(kept: Mapping[str, KeptRows], base: str | None) -> list[str]:
    """Return what the metrics say about the kept parties."""
    names = ", ".join(f"'{party}'" for party in kept)
    notes = [f"Kept from {base}, and not trained again: {names}. They must keep that model."]
    if unused := int((~torch.stack([rows.usable for rows in kept.values()]).all(0)).sum()):
        notes.append(
            f"The final head was fitted without {unused:,} training rows, whose out-of-fold scores "
            "that model did not store. They count among the rows held by nobody."
        )
    return notes
