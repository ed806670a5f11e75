"""The label holder's own features, which take part as a trusted party that needs no messages."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from flwr_vfl.data.labels.splitting import TRAIN, VALIDATION
from flwr_vfl.learning.bottom import BottomLearner
from flwr_vfl.learning.building import choose_learner
from flwr_vfl.learning.model import LocalModel
from flwr_vfl.learning.schedules import SCHEDULES, LocalRows, PartySchedule
from flwr_vfl.learning.versions import MemoryVersions
from flwr_vfl.models.additive import score_count
from flwr_vfl.models.bottoms import DEFAULT_WIDTH, mlp
from flwr_vfl.models.passes import build_optimizer
from flwr_vfl.models.task import Task
from flwr_vfl.protocol.messages import Embeddings, Finish, Start, Step
from flwr_vfl.protocol.refusals import RefusedError
from flwr_vfl.randomness import derive_key, derive_seed, seeded
from flwr_vfl.strategies.one_shot import LOSSES
from flwr_vfl.strategies.plan import TrainingPlan
from flwr_vfl.strategies.settings import OWN_FEATURES, StrategySettings, tensor_like

if TYPE_CHECKING:
    from flwr_vfl.data.features.preprocessing import Preprocessor


def build_own_model(
    settings: StrategySettings,
    task: Task,
    preprocessor: "Preprocessor",
    key: bytes = b"",
) -> LocalModel:
    """Return the untrained model for the own features that `preprocessor` gives."""
    example = tensor_like(settings).new_zeros(2, *preprocessor.shape)

    def bottom() -> BottomLearner:
        with seeded(derive_seed(key, "bottom")):
            module = mlp(preprocessor.shape, DEFAULT_WIDTH).to(example)
        optimizer = partial(
            build_optimizer, name=settings.optimizer, learning_rate=settings.learning_rate
        )
        return BottomLearner(module, optimizer, key)

    scores = score_count(task) if settings.schedule == "one-shot" else None
    learner = choose_learner(settings, bottom, example, preprocessor.state(), key, scores=scores)
    return LocalModel(OWN_FEATURES, learner, example)


@dataclass
class OwnFeatures:
    """Answers the same training requests as a party, with the same code."""

    schedule: PartySchedule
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
    from flwr_vfl.data.features.preprocessing import NoFeaturesError, Preprocessor

    rows, settings, table = plan.rows, plan.settings, plan.rows.labels.features
    if table is None:
        return None, []
    try:
        train = (rows.split == TRAIN).nonzero()[:, 0].numpy()
        preprocessor = Preprocessor.fit(table, train, settings, format_1=plan.is_format_1)
    except NoFeaturesError:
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
    schedule = SCHEDULES[settings.schedule](model, local, versions, resident=True)
    return OwnFeatures(schedule, versions, preprocessor.state()), [
        *table.notes,
        *preprocessor.notes,
    ]
