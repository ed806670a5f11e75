"""The label holder's own features, which take part as a trusted party that needs no messages."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flwr_vfl.data.cells import Rows
from flwr_vfl.data.features.preprocessing import NoFeaturesError, Preprocessor
from flwr_vfl.data.labels.splitting import TRAIN, VALIDATION
from flwr_vfl.data.table import Table
from flwr_vfl.model_settings import OWN_FEATURES, tensor_like
from flwr_vfl.models.task import LOSSES
from flwr_vfl.prediction.own_model import build_own_model
from flwr_vfl.protocol.messages import Embeddings, Finish, Start, Step
from flwr_vfl.protocol.refusals import RefusedError
from flwr_vfl.randomness import derive_key
from flwr_vfl.schedules.party import LocalRows, PartySchedule
from flwr_vfl.schedules.versions import MemoryVersions
from flwr_vfl.strategies.old_checkpoints.columns import old_preprocessor
from flwr_vfl.strategies.plan import TrainingPlan


@dataclass
class OwnFeatures:
    """Answers the same training requests as a party, with the same code."""

    schedule: PartySchedule[Any]
    versions: MemoryVersions
    preprocessing: dict[str, Any]

    def answer(self, request: Start | Step | Finish) -> dict[str, Embeddings]:
        """Return the reply under `OWN_FEATURES`, or nothing if the gradient is not finite."""
        schedule = self.schedule
        if isinstance(request, Start):
            return {OWN_FEATURES: schedule.start(request)}
        if isinstance(request, Finish):
            schedule.restore(request.version)
            embeddings = schedule.embed_all()
            return {OWN_FEATURES: Embeddings(width=schedule.model.width, embeddings=embeddings)}
        try:
            return {OWN_FEATURES: schedule.step(request)}
        except RefusedError:
            return {}


def prepare_own_features(
    plan: TrainingPlan, saved: Mapping[str, Tensor]
) -> tuple[OwnFeatures | None, list[str]]:
    """Return the own features, if any are usable, and notes. `saved` is from a checkpoint."""
    rows, settings, table = plan.rows, plan.settings, plan.rows.labels.features
    if table is None:
        return None, []
    train = (rows.split == TRAIN).nonzero()[:, 0].numpy()
    if not (preprocessor := _preprocessor(plan, table, train)).columns:
        return None, [f"{table.name}: none of its other columns is a usable feature."]
    order = rows.split.argsort(stable=True)
    inputs = torch.from_numpy(preprocessor.transform(table))[order].to(tensor_like(settings))
    validation_rows = int((rows.split == VALIDATION).sum())
    local = LocalRows(
        rows.ids[order.numpy()].tolist(),
        inputs,
        len(train),
        validation_rows,
        LOSSES[rows.task.kind],
    )
    model = build_own_model(
        settings, rows.task, preprocessor, derive_key(plan.secret, "own features")
    )
    versions = MemoryVersions(saved)
    schedule = plan.schedule.party(model, local, versions, resident=True)
    return OwnFeatures(schedule, versions, preprocessor.state()), [
        *table.notes,
        *preprocessor.notes,
    ]


def _preprocessor(plan: TrainingPlan, table: Table, train: Rows) -> Preprocessor:
    if plan.preprocessing is not None:
        return Preprocessor.from_state(plan.preprocessing)
    if plan.format < 3:
        return old_preprocessor(table, train, plan.settings, plan.format)
    plan.settings.check_monotone(plan.settings, OWN_FEATURES)
    try:
        return Preprocessor.fit(table, train, plan.settings)
    except NoFeaturesError:
        return Preprocessor()
