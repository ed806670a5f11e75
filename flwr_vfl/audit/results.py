"""What a label holder's store says about a model's held-out rows. No party is needed."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from flwr_vfl.audit.trials import held_out
from flwr_vfl.data.labels.splitting import PARTS
from flwr_vfl.data.labels.target import Target
from flwr_vfl.errors import InputError
from flwr_vfl.evaluation.bootstrap import Bootstrap
from flwr_vfl.evaluation.held_out import Evaluation
from flwr_vfl.evaluation.statistics import STATISTIC_NAMES
from flwr_vfl.models.task import Task
from flwr_vfl.prediction.embedded import Embedded
from flwr_vfl.prediction.model import Manifest, ServerModel
from flwr_vfl.store import storage
from flwr_vfl.store.layout import HolderModelFiles

_FEWEST_ROWS = 5


def load_metrics(folder: Path) -> dict[str, Any]:
    """Return the ``metrics.json`` in a model's folder."""
    return storage.load_json(HolderModelFiles(folder).metrics, "metrics")


def scored_part(metrics: dict[str, Any]) -> str:
    """Return the part of the split that a model is judged on."""
    return "test" if metrics["split"]["test"] else "validation"


@dataclass
class Results:
    """A model's stored rows, on the CPU, and the figures that its training reported.

    Attributes
    ----------
    evaluation : Evaluation
        The held-out rows. There are fewer than in training after ``forget``, and in a model
        that stored only a sample.
    """

    manifest: Manifest
    metrics: dict[str, Any]
    data: Embedded
    evaluation: Evaluation

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read a model's folder. Its head and hooks are built only if it has no stored scores."""
        if not HolderModelFiles(folder).sample.exists():
            raise InputError(
                f"{folder} has no embeddings.safetensors, which an audit needs. If forget deleted "
                "it, train the model again. Its scores are still in metrics.json."
            )
        manifest, data = Manifest.load(folder), Embedded.load_sample(folder, torch.device("cpu"))
        if len(rows := held_out(data)) < _FEWEST_ROWS:
            raise InputError(
                f"The model kept {len(rows)} held-out rows, and an audit needs {_FEWEST_ROWS}. "
                "Train it with a larger test_share."
            )
        metrics = load_metrics(folder)
        if not all(len(data.part(PARTS[part])) for part in ("train", scored_part(metrics))):
            raise InputError(f"After forget, {folder} has too few rows to audit. Train it again.")
        if HolderModelFiles(folder).evaluation.exists():
            target = Target.from_state(manifest.target)
            outputs = len(target.classes) or len(target.columns)
            task = Task(target.kind, outputs, manifest.settings["threshold"])
            evaluation = Evaluation.load(folder, task)
        else:
            evaluation = Evaluation.of(ServerModel.load(folder, {"device": "cpu"}), rows)
        return cls(manifest, metrics, data, evaluation)

    @property
    def task(self) -> Task:
        """What the model predicts."""
        return self.evaluation.scored.task

    @property
    def target(self) -> Target:
        """The target's columns and classes."""
        return Target.from_state(self.manifest.target)

    @property
    def part(self) -> str:
        """``"test"``, or ``"validation"`` for a job without test rows."""
        return scored_part(self.metrics)

    @cached_property
    def statistics(self) -> dict[str, float]:
        """The training's own figures, and from the stored rows any that it did not report."""
        found = self.evaluation.scored.statistics() | self.metrics[self.part]
        return {name: found[name] for name in STATISTIC_NAMES if name in found}

    @cached_property
    def intervals(self) -> dict[str, list[float]]:
        """The 95% interval of each of `statistics` that has one."""
        scored = self.evaluation.scored
        reported: dict[str, list[float]] = self.metrics.get("test_intervals", {})
        return reported or Bootstrap(self.task, scored.targets).intervals(scored, self.statistics)

    @property
    def metric(self) -> str:
        """The statistic that sums the model up."""
        return self.task.headline(self.statistics)

    @cached_property
    def guessing(self) -> float:
        """That statistic for the best answer that is the same for every row."""
        if self.metric != "accuracy":
            return 0.5 if self.metric == "auc" else 0.0
        scored = self.evaluation.scored
        totals = scored.targets.bincount(torch.from_numpy(scored.weight))
        return float(totals.max() / totals.sum())
