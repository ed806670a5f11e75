"""The label holder's extension points. Every defence is a list of these hooks."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from flwr_vfl.models.task import Task

Blocks = dict[str, Tensor]
"""One matrix ``[rows, width]`` per party, in the order of `HookContext.parties`."""

Phase = Literal["train", "validation", "fit", "calibrate", "predict"]


@dataclass
class HookContext:
    """What a hook may know about the rows in hand, and where it leaves its findings.

    Attributes
    ----------
    phase : str
        ``"train"`` and ``"validation"`` while the parties learn. Once they are frozen: ``"fit"``
        on the training and validation rows, ``"calibrate"`` on the validation rows with the
        final head fitted, and ``"predict"``.
    mask : Tensor
        ``[rows, parties]``, true where a block is present. An absent block holds zeros. A hook
        that distrusts a block assigns a new mask, and all later hooks treat it as absent. The
        block is set to zero only if that happens in `Hook.on_embeddings`.
    rows : Tensor
        The rows' positions among the job's ids, sorted. Empty when predicting.
    targets : Tensor, optional
        None when predicting. Under label protection they are flipped until the parties freeze.
    weights : Tensor, optional
        ``[rows]``, the sample weights, with a mean of 1 over the training rows. None without the
        setting ``weight``, when predicting, and under label protection until the parties freeze.
    is_validation : Tensor
        ``[rows]``. In the ``"fit"`` phase, true for the rows to calibrate on and not to fit.
    trusted : sequence of str
        The parties that are assumed never to lie.
    generator : torch.Generator
        Seeded from the label holder's secret while training and fitting, and then by a constant.
    received, received_mask
        The blocks and the mask as they came, before any hook.
    dropped : Tensor
        ``[rows, parties]``, the blocks that `drop` took out of `mask`.
    stages : dict
        By class name, the hooks that have run on these rows and that a later one builds on.
    suspects : Tensor
        ``[rows, parties]``. Assign a new one to name parties in the predictions.
    certify : bool
        Whether the user asked for certificates. A hook that gives them sets `certified`.
    has_intervals : bool
        Whether the model certifies by trying every level, which needs nothing of a hook.
    correct : bool
        False while the test rows are scored without the defence's corrections, for comparison.
    notes : list of str
        Sentences for the training summary.
    findings : dict
        Figures for ``metrics.json``.
    """

    phase: Phase
    parties: Sequence[str]
    mask: Tensor
    _: KW_ONLY
    task: Task = field(default_factory=lambda: Task("binary", 2))
    rows: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    targets: Tensor | None = None
    weights: Tensor | None = None
    is_validation: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.bool))
    trusted: Sequence[str] = ()
    generator: torch.Generator = field(default_factory=torch.Generator)
    received: Blocks = field(default_factory=dict)
    certify: bool = False
    certified: Tensor | None = None
    has_intervals: bool = False
    correct: bool = True
    notes: list[str] = field(default_factory=list)
    findings: dict[str, Any] = field(default_factory=dict)
    received_mask: Tensor = field(init=False)
    suspects: Tensor = field(init=False)
    dropped: Tensor = field(init=False)
    stages: dict[str, "Hook"] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.received_mask = self.mask
        self.suspects, self.dropped = torch.zeros_like(self.mask), torch.zeros_like(self.mask)
        if not len(self.is_validation):
            self.is_validation = self.mask.new_zeros(len(self.mask))

    def drop(self, blocks: Tensor) -> None:
        """Mask `blocks` ``[rows, parties]`` on other parties' evidence, and name them as suspects.

        They stay `available`, because a certificate must not depend on a verdict that a liar could
        have caused.
        """
        self.dropped = self.dropped | (blocks & self.mask)
        self.mask, self.suspects = self.mask & ~blocks, self.suspects | blocks

    @property
    def available(self) -> Tensor:
        """``[rows, parties]``: the blocks that came, less those that a hook declared absent."""
        return self.received_mask & (self.mask | self.dropped)

    @property
    def device(self) -> torch.device:
        """Where the tensors live."""
        return self.mask.device


class Hook:
    """Base class of the label holder's hooks. Override what you need; return new tensors.

    Attributes
    ----------
    corrects : bool
        Whether it leaves its corrections out when `HookContext.correct` is false.
    is_blockwise : bool
        Whether what it does to one party's block depends on no other block, and it leaves the
        scores alone. An additive head's intervals need that of every hook that changes either.
    holds_to_levels : bool
        Whether a model with this hook holds each party to its levels, before any hook runs.
    """

    corrects: ClassVar[bool] = False
    is_blockwise: ClassVar[bool] = False
    holds_to_levels: ClassVar[bool] = False

    def requires(self) -> Sequence["Hook"]:
        """Return an example of each kind of hook that must come earlier in the list."""
        return ()

    def tolerated_liars(self, task: Task) -> int | None:
        """Return how many liars its certificates allow for, or None if it gives none."""
        return None

    def teams(self, parties: Sequence[str]) -> list[list[str]] | None:
        """Say which parties train together under one head. None leaves it to other hooks."""
        return None

    def on_embeddings(self, embeddings: Blocks, context: HookContext) -> Blocks:
        """Change embeddings on arrival, in every phase. Gradients pass straight through."""
        return embeddings

    def on_gradients(self, gradients: Blocks, context: HookContext) -> Blocks:
        """Change gradients before they leave."""
        return gradients

    def fit(self, embeddings: Blocks, context: HookContext) -> None:
        """Learn from the embeddings once the parties are frozen."""

    def before_head(self, embeddings: Blocks, context: HookContext) -> Blocks:
        """Change what the final head is fitted on and predicts from."""
        return embeddings

    def after_head(self, scores: Tensor, context: HookContext) -> Tensor:
        """Change the final head's scores ``[rows, outputs]``."""
        return scores

    def state_dict(self) -> dict[str, Tensor]:
        """Return what is to be saved with checkpoints and with the model."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned, if that was not empty."""


def join(blocks: Blocks) -> Tensor:
    """Return the blocks side by side, ``[rows, sum of widths]``."""
    return torch.cat(list(blocks.values()), dim=1)


def masked(blocks: Blocks, mask: Tensor) -> Blocks:
    """Return the blocks with zeros where `mask` ``[rows, parties]`` is false."""
    if mask.all():
        return blocks
    return {party: blocks[party].where(mask[:, i, None], 0) for i, party in enumerate(blocks)}


def widths_of(blocks: Blocks) -> list[int]:
    """Return each block's width."""
    return [block.shape[1] for block in blocks.values()]


def split_like(joined: Tensor, blocks: Blocks) -> Blocks:
    """Undo `join`."""
    return dict(zip(blocks, joined.split(widths_of(blocks), dim=1), strict=True))
