"""``flwr-vfl endpoint``."""

import os
from typing import Annotated

from typer import Option

from flwr_vfl.cli import options
from flwr_vfl.errors import InputError
from flwr_vfl.prediction.endpoint.settings import TOKEN_VARIABLE, EndpointSettings


def endpoint(
    folder: options.Folder,
    party: options.Parties = None,
    port: Annotated[int | None, Option(help="The default is 8080, and 0 picks one.")] = None,
    host: Annotated[str | None, Option(help="The default is loopback.")] = None,
    deadline: Annotated[
        float | None, Option(metavar="SECONDS", help="How long to wait for a party (default: 10).")
    ] = None,
    cache_seconds: Annotated[
        float | None, Option(metavar="SECONDS", help="How long to keep a party's answer for an id.")
    ] = None,
    certify: Annotated[bool, Option("--certify", help="Add certificates to every row.")] = False,
    explain: Annotated[bool, Option("--explain", help="Add points and reasons.")] = False,
    id_: options.Id = None,
    threshold: options.Threshold = None,
    device: options.Device = None,
    set_: options.Set = None,
) -> None:
    """Score rows over HTTP with a simulated job's model, for callers that know FLWR_VFL_TOKEN."""
    if not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        raise InputError(
            f"The endpoint needs a bearer token. Set {TOKEN_VARIABLE} to a long random text, such "
            "as the output of 'openssl rand -hex 32'."
        )
    if not (files := options.party_files(party)):
        raise InputError("Give at least one party's file with --party.")
    listening = {"port": port, "host": host, "deadline": deadline, "cache_seconds": cache_seconds}
    scoring = {"certify": certify, "explain": explain, "threshold": threshold, "device": device}
    parties = {name: {"data": file} for name, file in files.items()}
    keys = options.given(set_, parties=parties, id=id_, **listening, **scoring)
    own = {key: keys.pop(key) for key in [*keys] if _is_the_endpoints(key)}
    settings = EndpointSettings.parse(own, "the command line")
    from flwr_vfl.flower import require_web_framework

    require_web_framework()
    from flwr_vfl.prediction.endpoint.server import run_endpoint
    from flwr_vfl.simulation.prediction import SimulatedPredictor

    parties, keys = keys.pop("parties"), keys | settings.for_predictor
    run_endpoint(lambda: SimulatedPredictor.in_use(folder, parties, keys), settings, token)


def _is_the_endpoints(key: str) -> bool:
    return key.replace("-", "_") in EndpointSettings.model_fields
