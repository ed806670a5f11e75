"""The endpoint's routes. No id or feature reaches a log, whatever goes wrong."""

import hmac
import traceback
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

import anyio
from fastapi import FastAPI, Request, Response, Security
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from flwr_vfl.errors import InputError, PartyError, VflError, explain_memory
from flwr_vfl.log import logger
from flwr_vfl.prediction.endpoint import bodies
from flwr_vfl.prediction.endpoint.bodies import RequestError
from flwr_vfl.prediction.endpoint.following import Follower
from flwr_vfl.prediction.endpoint.metrics import Metrics
from flwr_vfl.prediction.endpoint.settings import EndpointSettings
from flwr_vfl.prediction.failures import NeededError
from flwr_vfl.prediction.predictor import ACCEPTING, GridPredictor
from flwr_vfl.store.promotions import GoneError

MAX_BODY_BYTES = 8 * 2**20

_BODY_SECONDS = 30
# An orchestrator gives a readiness check one second by default.
_READY_SECONDS = 0.5
_PROBLEMS = {
    400: "The body is not JSON.",
    401: "The bearer token is missing or wrong.",
    413: "The body or its number of rows is past the limit.",
    422: "The rows cannot be used.",
    503: "A party has failed, the model is deleted, or too many requests are under way.",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

Handler = Callable[[Request], Awaitable[Response]]


class Endpoint:
    """Answers with the model that `follower` has in use, to callers that know `token`.

    Attributes
    ----------
    app : FastAPI
        The ASGI application.
    """

    def __init__(self, follower: Follower, settings: EndpointSettings, token: str) -> None:
        self._follower, self._settings, self._token = follower, settings, token.encode()
        self.metrics = Metrics(follower)
        self._predictions, self._prefetches = _Slots(settings.max_requests), _Slots(1)
        self.metrics.in_progress.set_function(lambda: self._predictions.taken)
        # FastAPI's own pages would load scripts from another site.
        self.app = FastAPI(
            title="flwr_vfl", version=version("flwr-vfl"), docs_url=None, redoc_url=None
        )
        self.app.get("/health")(health)
        self.app.get("/ready", responses={503: {"description": "It could not."}})(self.ready)
        self._add("/v1/predict", self.predict, bodies.PredictRequest, bodies.PredictReply)
        self._add("/v1/prefetch", self.prefetch, bodies.PrefetchRequest, bodies.PrefetchReply)
        self._add("/metrics", self.prometheus)

    async def predict(self, request: Request) -> Response:
        """Score rows, or refuse if a party has failed that the others cannot stand in for."""
        with self._predictions:
            asked = bodies.parse(bodies.PredictRequest, await _body(request))
            bodies.check_rows(asked.rows, self._settings.max_request_rows)
            return _json(await self._predictions.run(self._score, asked))

    async def prefetch(self, request: Request) -> Response:
        """Cache the parties' answers for these ids. It has no deadline, and one runs at a time."""
        with self._prefetches:
            asked = bodies.parse(bodies.PrefetchRequest, await _body(request))
            failures = await self._prefetches.run(self._follower.current.fetch_ahead, asked.ids)
            return _json({"missing": sorted(failures)})

    def ready(self, request: Request) -> Response:
        """Say whether a prediction could be served now. With the token, also say why."""
        predictor, status = self._follower.current, 200
        about: dict[str, Any] = {}
        predictor.asker.probe(seconds=_READY_SECONDS)
        try:
            predictor.check_ready()
        except VflError as error:
            status, about = 503, {"detail": str(error)}
        about |= _model_of(predictor) | {"failed": sorted(predictor.asker.failing())}
        about |= {"pending": problem} if (problem := self._follower.problem) else {}
        state = {"status": "ready" if status == 200 else "not ready"}
        return _json(state | (about if self._has_token(request) else {}), status)

    async def prometheus(self, request: Request) -> Response:
        """Give the metrics, in Prometheus's text format."""
        return Response(self.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    def _score(self, asked: bodies.PredictRequest) -> dict[str, Any]:
        choices = asked.model_dump(exclude={"rows"}, exclude_none=True)
        predictor = self._follower.current
        try:
            with self.metrics.seconds.time():
                table = predictor.read(asked.rows)
                scores = predictor.score(table, needs_own_features=True, **choices)
        except NeededError as error:
            self.metrics.observe_refusal(error.parties, len(asked.rows))
            raise
        finally:
            self.metrics.log_parties()
        self.metrics.observe(predictor, scores)
        columns = {name: scores.frame[name].tolist() for name in scores.frame}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        notes = {"notes": scores.notes} if scores.notes else {}
        return _model_of(predictor) | {"predictions": rows} | notes

    def _add(
        self,
        path: str,
        handler: Handler,
        takes: type[BaseModel] | None = None,
        gives: type[BaseModel] | None = None,
    ) -> None:
        """Add a route that needs the token. It reads its body only after checking that."""

        async def route(request: Request) -> Response:
            response = await self._answer(handler, request)
            self.metrics.requests.labels(path, response.status_code).inc()
            return response

        content = {"application/json": {"schema": takes.model_json_schema()}} if takes else {}
        self.app.add_api_route(
            path,
            route,
            methods=["POST" if takes else "GET"],
            name=handler.__name__,
            description=handler.__doc__,
            response_model=gives,
            dependencies=[Security(_described_bearer)],
            responses={
                status: {"description": text, "model": bodies.Problem}
                for status, text in _PROBLEMS.items()
                if takes or status == 401
            },
            openapi_extra={"requestBody": {"required": True, "content": content}} if takes else {},
        )

    def _has_token(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        is_known = hmac.compare_digest(token.strip().encode("latin-1"), self._token)
        return is_known and scheme.lower() == "bearer"

    async def _answer(self, handler: Handler, request: Request) -> Response:
        try:
            if not self._has_token(request):
                raise RequestError(401, "Send the header 'Authorization: Bearer TOKEN'.")
            with explain_memory():
                return await handler(request)
        except RequestError as error:
            status, detail = error.status, str(error)
        except NeededError as error:
            return _json({"detail": f"{error} {ACCEPTING}", "failed": error.parties}, 503)
        except GoneError as error:
            status, detail = 503, str(error)
        except InputError as error:
            status, detail = 422, str(error)
        except PartyError as error:
            status, detail = 502, str(error)
        except Exception as error:
            # Its text may quote a row, and the lines of code do not.
            where = "".join(traceback.format_tb(error.__traceback__))
            logger.warning("A request failed with %s at:\n%s", type(error).__name__, where)
            status, detail = 500, "The request failed. The endpoint's log says where."
        return _json({"detail": detail}, status)


class _Slots:
    """Admits `limit` requests at once, each with a thread, and refuses any more."""

    def __init__(self, limit: int) -> None:
        self.taken, self._limit, self._threads = 0, limit, anyio.CapacityLimiter(limit)

    def __enter__(self) -> None:
        if self.taken >= self._limit:
            raise RequestError(503, f"{self._limit} such request(s) are under way. Try again.")
        self.taken += 1

    def __exit__(self, *error: object) -> None:
        self.taken -= 1

    async def run(self, work: Callable[[Any], Any], argument: object) -> Any:
        return await anyio.to_thread.run_sync(work, argument, limiter=self._threads)


# It puts the token into the OpenAPI description, and checks nothing.
_described_bearer = HTTPBearer(auto_error=False)


async def health() -> dict[str, str]:
    """Say that the process is alive, whether or not it could serve a prediction."""
    return {"status": "ok"}


def _model_of(predictor: GridPredictor) -> dict[str, Any]:
    return {"model": predictor.options.model, "model_id": predictor.model.manifest.model}


async def _body(request: Request) -> bytes:
    too_long = RequestError(413, f"The body is over {MAX_BODY_BYTES >> 20} MB. Send fewer rows.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_long
    body = bytearray()
    try:
        with anyio.fail_after(_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise too_long
    except (TimeoutError, ClientDisconnect):
        raise RequestError(408, f"The body did not arrive within {_BODY_SECONDS} s.") from None
    return bytes(body)


def _json(content: object, status: int = 200) -> Response:
    body = to_json(content, inf_nan_mode="null")
    return Response(body, status, _HEADERS.get(status), "application/json")
