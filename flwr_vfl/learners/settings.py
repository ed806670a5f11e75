"""Which learner one side uses."""

from typing import Literal

from pydantic import Field

from flwr_vfl.plugins import Plugin, Reference
from flwr_vfl.settings import Settings


class LearnerSettings(Settings):
    """The keys that a party and the label holder's own features share."""

    learner: Plugin = Reference(use="bottom")
    monotone: dict[str, Literal[-1, 1]] = Field(default_factory=dict)

    @property
    def has_bottom(self) -> bool:
        """Whether the learner is a torch bottom."""
        return isinstance(self.learner.use, str) and self.learner.use == "bottom"

    @property
    def has_trees(self) -> bool:
        """Whether the learner is the built-in boosted trees."""
        return isinstance(self.learner.use, str) and self.learner.use == "trees"
