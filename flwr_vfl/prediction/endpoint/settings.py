"""How the endpoint listens, and how much it takes on."""

from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt

from flwr_vfl.settings import Settings

TOKEN_VARIABLE = "FLWR_VFL_TOKEN"


class EndpointSettings(Settings):
    """``docs/settings.md`` describes each key."""

    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8080, ge=0, le=65535)
    deadline: PositiveFloat = 10
    cache_seconds: float = Field(default=0, ge=0)
    max_request_rows: PositiveInt = 1000
    max_requests: PositiveInt = 200

    @property
    def for_predictor(self) -> dict[str, Any]:
        """Those of the keys that are the predictor's."""
        return {"deadline": self.deadline, "cache_seconds": self.cache_seconds}
