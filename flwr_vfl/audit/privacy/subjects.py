"""A party under audit: its settings, and a sample of its rows held in memory."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from flwr_vfl.audit.privacy.scores import Scorer
from flwr_vfl.clients.bottom import build_bottom
from flwr_vfl.clients.levels import level_count
from flwr_vfl.clients.settings import Party, PartySettings
from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.data.options import ReadOptions
from flwr_vfl.data.table import Table
from flwr_vfl.data.values.conventions import Conventions
from flwr_vfl.learners.building import ESTIMATOR_WIDTH

_PRESET_LIMITS = ("width", "clip", "noise", "decorrelation", "max_versions")
_ANY_REQUEST = {"allow": "both", "private_matching_only": False}


@dataclass
class Subject:
    """One party's sampled rows, sorted by id.

    Attributes
    ----------
    classes : Tensor
        ``[rows]``, each row's class, or its half of a regression target.
    labelled : bool
        False if `classes` only stand in for labels that the party does not have. They are then
        made from its own rows, so no attack may be told them.
    """

    name: str
    settings: PartySettings
    table: Table
    classes: Tensor
    labelled: bool = True

    @cached_property
    def scorer(self) -> Scorer:
        """The rows as features, to compare reconstructions with."""
        return self.scored_with(Preprocessor.fit(self.table, np.arange(len(self)), self.settings))

    @property
    def limits(self) -> dict[str, float | None]:
        """The release limits, by their keys."""
        classes = len(self.classes.unique())
        levels = level_count(self.settings.levels, classes if classes > 2 else 1)
        return {key: getattr(self.settings, key) for key in _PRESET_LIMITS} | {"levels": levels}

    @property
    def has_levels(self) -> bool:
        """Whether the party releases levels, and so takes part in the one-shot schedule alone."""
        return self.settings.levels != "off"

    @property
    def has_bottom(self) -> bool:
        """Whether a label holder can make the party train a torch bottom."""
        return self.settings.has_bottom and not (self.settings.is_auto and self.has_levels)

    @property
    def accepts_batches(self) -> bool:
        """Whether the party would take part in the batch schedule."""
        return self.has_bottom and not self.has_levels

    def __len__(self) -> int:
        return len(self.table)

    def scored_with(self, preprocessor: Preprocessor) -> Scorer:
        """Return a scorer for reconstructions in the scaling of `preprocessor`."""
        inputs = torch.from_numpy(preprocessor.transform(self.table))
        return Scorer(preprocessor, inputs, self.classes if self.labelled else None)

    def changed(self, **settings: Any) -> Self:
        """Return this party with other settings. A `privacy` preset replaces its other limits."""
        dropped = set(_PRESET_LIMITS) if "privacy" in settings else set()
        kept = {k: getattr(self.settings, k) for k in PartySettings.model_fields.keys() - dropped}
        return replace(self, settings=PartySettings.parse(kept | settings, self.name))

    def uncapped(self) -> Self:
        """Return this party without its cap on versions, for a copy that may stop later."""
        return self.changed(max_versions=2**31) if self.settings.max_versions else self

    def bottom(self, secret: bytes, scorer: Scorer | None = None) -> nn.Module:
        """Return the untrained bottom that `secret` gives for these rows, without its rotation.

        For a party with another learner, it is the stand-in that an attacker would train.
        """
        changes: dict[str, Any] = {"rotation": "none", "rotation_width": None}
        if not self.settings.has_bottom:
            changes["width"] = self.settings.width or ESTIMATOR_WIDTH
        settings = self.settings.model_copy(update=changes)
        scorer = scorer or self.scorer
        example = scorer.inputs[:2].to(getattr(torch, settings.precision))
        return build_bottom(settings, example, secret, scorer.preprocessor.state())

    def architecture(self) -> nn.Module:
        """Return a bottom with the party's layers and none of its weights."""
        bottom = self.bottom(bytes(32))
        # A module passed as an object comes back with the party's own initial weights.
        for layer in bottom.modules():
            if callable(reset := getattr(layer, "reset_parameters", None)):
                reset()
        return bottom

    def as_party(self) -> Party:
        """Return a party that holds just this sample."""
        settings = {key: getattr(self.settings, key) for key in PartySettings.model_fields}
        return Party.parse(settings | _ANY_REQUEST | {"data": replace(self.table)}, self.name)


def as_frame(table: Table, options: ReadOptions) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return a table's rows, and the options that read them back as `options` read its file."""
    key = options.id_columns[0] or "row id"
    columns = {
        name: column if isinstance(column, np.ndarray) else column.to_pylist()
        for name, column in table.columns.items()
    }
    kinds = {name: k for name, k in options.columns.items() if name not in options.verbatim_columns}
    reading = options.model_dump(include={"decimal", "date_order", "max_categories"})
    reading |= {"id": key, "normalize_ids": False, "columns": {} if table.events else kinds}
    if table.separator == "," and not options.decimal:
        # A frame has no separator to say that the comma in 48,811 marks thousands.
        reading["decimal"] = Conventions(table, np.arange(len(table))).shared_decimal or "."
    return pd.DataFrame({key: table.ids} | columns), reading
