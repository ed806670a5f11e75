"""What a prediction may choose."""

from pydantic import Field, PositiveFloat

from flwr_vfl.data.options import ReadOptions
from flwr_vfl.model_settings import Names
from flwr_vfl.plugins import Plugin, Reference
from flwr_vfl.protocol.messages import Name
from flwr_vfl.transport.settings import Connection


class PredictionSettings(ReadOptions, Connection):
    """What a prediction may choose. Reading options, `head` and `hooks` default to the model's."""

    model: Name = "default"
    dataset: Name = "train"
    certify: bool = False
    explain: bool = False
    learner: Plugin = Reference(use="bottom")
    without: Names = ()
    optional: Names = ()
    threshold: float = Field(default=0.5, gt=0, lt=1)
    head: Plugin = Reference(use="mlp")
    hooks: tuple[Plugin, ...] = ()
    patience: float = Field(default=60, ge=0)
    continue_without: bool = True
    timeout: PositiveFloat = 3600
    deadline: PositiveFloat | None = None
    cache_seconds: float = Field(default=0, ge=0)
