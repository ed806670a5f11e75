"""Which learner one side uses."""

from typing import Literal

from pydantic import Field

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
