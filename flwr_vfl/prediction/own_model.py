"""The model on the label holder's own features."""

from functools import partial

from flwr_vfl.data.features.preprocessing import Preprocessor
from flwr_vfl.learners.bottom import BottomLearner
from flwr_vfl.learners.building import choose_learner
from flwr_vfl.learners.model import LocalModel
from flwr_vfl.model_settings import OWN_FEATURES, StrategySettings, tensor_like
from flwr_vfl.models.bottoms import DEFAULT_WIDTH, mlp
from flwr_vfl.models.passes import build_optimizer
from flwr_vfl.models.task import Task, score_count
from flwr_vfl.randomness import derive_seed, seeded
from flwr_vfl.schedules import SCHEDULES


def build_own_model(
    settings: StrategySettings,
    task: Task,
    preprocessor: Preprocessor,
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

    scores = score_count(task) if SCHEDULES[settings.schedule].sends_scores else None
    learner = choose_learner(settings, bottom, example, preprocessor.state(), key, scores=scores)
    return LocalModel(OWN_FEATURES, learner, example)
