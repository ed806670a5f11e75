"""What is to be predicted."""

from dataclasses import dataclass
from typing import Any, Literal, Self


@dataclass(frozen=True)
class Target:
    """The thing to predict. Only a regression has several `columns`.

    `classes` are in the user's spelling, and a binary target's positive class is the second.
    """

    kind: Literal["binary", "multiclass", "regression"]
    columns: tuple[str, ...]
    classes: tuple[str, ...] = ()

    def state(self) -> dict[str, Any]:
        """Return the target as JSON values."""
        return {"kind": self.kind, "columns": list(self.columns), "classes": list(self.classes)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Undo `state`."""
        return cls(state["kind"], tuple(state["columns"]), tuple(state["classes"]))
