"""Build the learner that a side's settings and the schedule call for."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from flwr_vfl.errors import InputError
from flwr_vfl.learners.bottom import BottomLearner
from flwr_vfl.learners.cross_fitting import CrossFitted
from flwr_vfl.learners.estimator import Estimator
from flwr_vfl.learners.learner import Learner
from flwr_vfl.learners.network import Network
from flwr_vfl.learners.settings import LearnerSettings

# Under the epoch schedule an estimator is fitted for each number that it sends.
ESTIMATOR_WIDTH = 4


def choose_learner(
    settings: LearnerSettings,
    bottom: Callable[[], BottomLearner],
    example: Tensor,
    preprocessing: Mapping[str, Any],
    key: bytes,
    *,
    scores: int | None,
    width: int | None = None,
) -> Learner:
    """Return the untrained learner for rows like `example`.

    Parameters
    ----------
    bottom : callable
        Builds the side's torch bottom, if that is needed.
    scores : int, optional
        Under the one-shot schedule, how many scores a row has.
    """
    if settings.monotone and not settings.has_trees:
        raise InputError(
            "'monotone' needs learner = 'trees'. Set that too, or leave it out.", key="learner"
        )
    if settings.has_bottom and scores is None:
        return bottom()
    from flwr_vfl.data.features.preprocessing import Preprocessor

    columns = Preprocessor.from_state(dict(preprocessing)).layout
    outputs = scores or width or ESTIMATOR_WIDTH
    build: Callable[[], Estimator]
    if settings.is_auto:
        from flwr_vfl.learners.kernel.model import KernelModel

        build = partial(KernelModel, columns)
    elif settings.has_bottom:
        template = bottom()
        build = partial(Network, template.module, example, outputs, template.build_optimizer)
    elif settings.has_trees:
        if find_spec("lightgbm") is None:
            # A party's small install has it only if its job asked for trees.
            raise InputError("learner = 'trees' needs LightGBM. Run: pip install lightgbm")
        from flwr_vfl.learners.trees import BoostedTrees

        build = partial(BoostedTrees, columns, settings.monotone, **settings.learner.settings)
    else:
        names = dict.fromkeys(("auto", "bottom", "trees"))
        build = partial(settings.learner.build, Estimator, built_in=names)  # type: ignore[type-abstract]
    return CrossFitted(build, outputs, columns, key)
