"""The held-out rows' scores, kept so that a model can be reported on without its parties."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from flwr_vfl.data.labels.groups import Groups, group_column
from flwr_vfl.data.labels.reading import Labels
from flwr_vfl.data.names import fold
from flwr_vfl.data.options import ColumnKind
from flwr_vfl.evaluation.statistics import Scored
from flwr_vfl.models.task import Task
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.model import ServerModel
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderModelFiles

MOST_GROUP_COLUMNS = 200


@dataclass
class Evaluation:
    """A model's scores of its test rows, or of its validation rows if it has none.

    Attributes
    ----------
    rows : Tensor
        The rows' positions among the job's sorted ids.
    groups : dict
        By column of the label holder's, the group that each row is in.
    """

    scored: Scored
    rows: Tensor
    groups: dict[str, Groups] = field(default_factory=dict)

    @classmethod
    def of(cls, model: ServerModel, rows: Embedded, scores: Tensor | None = None) -> Self:
        """Return the evaluation of `model` on `rows`, whose `scores` may be known already."""
        scores = model.predict(rows.blocks, rows.mask).scores if scores is None else scores
        scored = Scored.of(model.task, scores, rows.targets, rows.weights, model.tensors["scale"])
        return cls(scored, rows.rows.cpu())

    def add_groups(self, labels: Labels, kinds: dict[str, ColumnKind]) -> None:
        """Group the rows by each of the label holder's columns, first by those that are ignored."""
        stated = {fold(name): kind for name, kind in kinds.items()}
        names = sorted(labels.table.columns, key=lambda name: stated.get(fold(name)) != "ignore")
        for name in names[:MOST_GROUP_COLUMNS]:
            kind = stated.get(fold(name))
            self.groups[name] = group_column(labels.table, name, self.rows.numpy(), kind)

    def save(self, folder: Path) -> None:
        """Write one file, in which every tensor has one entry per row."""
        scored = self.scored
        tensors = {"rows": self.rows, "scores": scored.scores, "targets": scored.targets}
        tensors |= {} if scored.weights is None else {"weights": scored.weights}
        if self.groups:
            codes = [torch.from_numpy(groups.codes) for groups in self.groups.values()]
            tensors["groups"] = torch.stack(codes, dim=1)
        fields = {"groups": {column: groups.names for column, groups in self.groups.items()}}
        storage.save(HolderModelFiles(folder).evaluation, "evaluation", fields, tensors)

    @classmethod
    def load(cls, folder: Path, task: Task) -> Self:
        """Read back what `save` wrote."""
        fields, tensors = storage.load(HolderModelFiles(folder).evaluation, "evaluation")
        scored = Scored(task, tensors["scores"], tensors["targets"], tensors.get("weights"))
        groups = {
            column: Groups(names, tensors["groups"][:, index].numpy())
            for index, (column, names) in enumerate(fields["groups"].items())
        }
        return cls(scored, tensors["rows"], groups)
