"""Which learner one side uses."""

from importlib.util import find_spec
from typing import Literal

from pydantic import Field

from flwr_vfl.errors import InputError
from flwr_vfl.plugins import Plugin, Reference
from flwr_vfl.settings import Settings


class LearnerSettings(Settings):
    """The keys that a party and the label holder's own features share."""

    learner: Plugin = Reference(use="auto")
    monotone: dict[str, Literal[-1, 1]] = Field(default_factory=dict)

    @property
    def is_auto(self) -> bool:
        """Whether the schedule decides: the kernel model for scores, and else a torch bottom."""
        return isinstance(self.learner.use, str) and self.learner.use == "auto"

    @property
    def has_bottom(self) -> bool:
        """Whether the learner may be a torch bottom."""
        return isinstance(self.learner.use, str) and self.learner.use in ("auto", "bottom")

    @property
    def has_trees(self) -> bool:
        """Whether the learner is the built-in boosted trees."""
        return isinstance(self.learner.use, str) and self.learner.use == "trees"

    def check_for_training(self, sends_scores: bool) -> None:
        """Refuse what a new model would ignore. A stored model that has it still loads."""
        if self.monotone and not sends_scores:
            raise InputError(
                "'monotone' orders a score, and this schedule takes embeddings. Train with the "
                "one-shot schedule, or leave it out.",
                key="monotone",
            )
        if self.has_trees and self.learner.settings and find_spec("lightgbm"):
            from flwr_vfl.learners.tree_parameters import main_parameters

            main_parameters(self.learner.settings)
