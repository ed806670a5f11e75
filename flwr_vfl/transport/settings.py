"""How the label holder reaches the parties."""

from pydantic import Field

from flwr_vfl.devices import DeviceName
from flwr_vfl.protocol.messages import Matching
from flwr_vfl.settings import Settings


class Connection(Settings):
    """How to reach the parties. None of it changes what is learned, so a later run may differ."""

    matching: Matching = "private"
    patience: float = Field(default=300, ge=0)
    continue_without: bool = False
    pins: dict[str, int] = Field(default_factory=dict)
    device: DeviceName = "auto"


CONNECTION = frozenset(Connection.model_fields)
