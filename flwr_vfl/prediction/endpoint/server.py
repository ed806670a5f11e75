"""Run the endpoint on a port."""

import contextlib
import ipaddress
import socket
from collections.abc import Callable, Iterator

import uvicorn

from flwr_vfl.errors import InputError
from flwr_vfl.log import logger
from flwr_vfl.prediction.endpoint.api import Endpoint
from flwr_vfl.prediction.endpoint.following import Follower
from flwr_vfl.prediction.endpoint.settings import EndpointSettings
from flwr_vfl.prediction.predictor import GridPredictor

_BACKLOG = 2048


def run_endpoint(load: Callable[[], GridPredictor], settings: EndpointSettings, token: str) -> None:
    """Answer until the process is stopped. Connections are refused until the parties are ready.

    `load` returns a predictor for the model in use, and is called again when its store changes.
    """
    with contextlib.ExitStack() as stack:
        with _explained(settings):
            family, _, _, _, address = socket.getaddrinfo(
                settings.host, settings.port, type=socket.SOCK_STREAM
            )[0]
            # With the protocol named, asyncio sends each answer at once.
            listener = stack.enter_context(
                socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            )
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        endpoint = Endpoint(follower := Follower(load), settings, token)
        logger.info("Asking the parties to prepare: %s", ", ".join(follower.current.parties))
        follower.current.prepare()
        endpoint.metrics.log_parties()
        logger.info("Serving %s", follower.current.title)
        stack.enter_context(follower.following())
        with _explained(settings):
            listener.listen(_BACKLOG)
        host, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(host).is_loopback:
            logger.warning("The endpoint has no TLS, and other machines can reach it. Use a proxy.")
        logger.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        # The access log would have each URL's query, in which a caller might put an id.
        config = uvicorn.Config(
            endpoint.app,
            log_config=None,
            log_level="warning",
            access_log=False,
            backlog=_BACKLOG,
            timeout_graceful_shutdown=int(settings.deadline) + 1,
        )
        uvicorn.Server(config).run([listener])


@contextlib.contextmanager
def _explained(settings: EndpointSettings) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {settings.host:.80}:{settings.port}: "
            f"{getattr(error, 'strerror', error)}. Choose another host or port."
        ) from error
