"""All that differs between the versions of Flower that flwr_vfl runs on, from 1.21."""

import time
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec

from flwr.app import Message, Metadata, RecordDict
from flwr.serverapp import Grid

from flwr_vfl.errors import VflError

try:
    from flwr.supercore import telemetry
    from flwr.supercore.run import Run
except ImportError:  # Before 1.32.
    from flwr.common import telemetry  # type: ignore[no-redef]
    from flwr.common.typing import Run  # type: ignore[attr-defined,no-redef]

__all__ = [
    "Run",
    "create_message",
    "node_start_times",
    "party_requirement",
    "ray_simulation",
    "require",
    "require_web_framework",
    "supports",
    "telemetry",
]

INSTALLED = version("flwr")

# For each part that needs more than the public API of 1.21: the oldest Flower, and the newest if
# the part imports internals, which change with every release.
_NEEDS = {
    "flwr-vfl run": ("1.29", None),
    "flwr-vfl serve": ("1.42", "1.42"),
    "the Ray runtime": ("1.29", None),
    "the commands of flwr-vfl new": ("1.42", None),
}


def supports(part: str) -> bool:
    """Whether `part` works with the installed Flower."""
    oldest, newest = _NEEDS[part]
    return _release(oldest) <= _release(INSTALLED) <= _release(newest or INSTALLED)


def require(part: str, otherwise: str) -> None:
    """Raise `VflError` unless `part` works here. `otherwise` says how to do without it."""
    if not supports(part):
        oldest, newest = _NEEDS[part]
        needed = f"{oldest}.x" if newest else f"{oldest} or newer"
        raise VflError(
            f"Flower {needed} is needed for {part}, and {INSTALLED} is installed. Install that "
            f"version, or {otherwise}."
        )


def ray_simulation() -> Callable[..., None]:
    """Return Flower's ``run_simulation``, or raise `VflError` if it or Ray is not here."""
    require("the Ray runtime", "use the runtime 'local'")
    if find_spec("ray") is None:
        raise VflError(
            "The runtime 'ray' needs Ray, which is not installed. Run: pip install "
            "'flwr[simulation]', or use the runtime 'local'."
        )
    try:
        from flwr.simulation import run_simulation
    except ImportError:
        raise VflError(
            f"Flower {INSTALLED} no longer has run_simulation, which the runtime 'ray' calls. "
            "Simulate on Ray with 'flwr run', or use the runtime 'local'."
        ) from None
    return run_simulation


def party_requirement() -> str:
    """Return the requirement on Flower for a party, which ``flwr-vfl serve`` must support."""
    oldest = _NEEDS["flwr-vfl serve"][0]
    return f"flwr=={INSTALLED}" if supports("flwr-vfl serve") else f"flwr=={oldest}.*"


def require_web_framework() -> None:
    """Raise `VflError` unless the endpoint's libraries are here. Flower brings them from 1.33."""
    if absent := [name for name in ("fastapi", "uvicorn") if find_spec(name) is None]:
        raise VflError(
            f"The endpoint needs {' and '.join(absent)}, which Flower {INSTALLED} does not bring. "
            f"Install Flower 1.33 or newer, or run: pip install {' '.join(absent)}"
        )


def create_message(content: RecordDict, message_type: str, node_id: int, ttl: float) -> Message:
    """Return a message for a node, inside a Flower runtime or outside one."""
    try:
        return Message(content, node_id, message_type, ttl=ttl)
    except RuntimeError:
        # From 1.38 the sender comes from a private global that only Flower's own runtimes set.
        metadata = Metadata(0, "", 1, node_id, "", "", time.time(), ttl, message_type)
        return Message(content=content, metadata=metadata)  # type: ignore[call-overload,no-any-return]


def node_start_times(grid: Grid) -> dict[int, str]:
    """Return when each online node last started. Before Flower 1.38 the times are empty."""
    if not hasattr(grid, "get_nodes"):
        return dict.fromkeys(grid.get_node_ids(), "")
    return {node.node_id: node.last_activated_at for node in grid.get_nodes()}


def _release(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in text.split(".")[:2])
