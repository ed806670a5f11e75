"""The endpoint's Prometheus metrics. Their labels are routes, statuses, parties and columns."""

from collections.abc import Sequence

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from flwr_vfl.log import logger
from flwr_vfl.prediction.endpoint.drift import DriftCollector
from flwr_vfl.prediction.endpoint.following import Follower
from flwr_vfl.prediction.failures import named_flags
from flwr_vfl.prediction.predictor import GridPredictor, Scores

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 4, 6, 8, 10, 15, 30, 60)
_BY_PARTY = {
    "missing": "Rows that were scored without the party, for any reason.",
    "lacking": "Rows that the party does not hold.",
    "failed": "Rows for which the party gave no answer, whether they were scored or refused.",
    "suspects": "Rows for which the party's answer looks false.",
}


class Metrics:
    """Counts what one endpoint has answered, and logs when a party stops or starts answering."""

    def __init__(self, follower: Follower) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._drift = DriftCollector(follower.current.drift)
        registry.register(self._drift)
        self._follower, self._failing = follower, set[str]()
        self.in_progress = Gauge(
            "flwr_vfl_requests_in_progress", "Predictions under way.", registry=registry
        )
        self.requests = Counter(
            "flwr_vfl_requests", "Answered requests.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "flwr_vfl_prediction_seconds", "Time to answer.", buckets=_SECONDS, registry=registry
        )
        self._rows = Counter("flwr_vfl_rows", "Rows scored.", registry=registry)
        self._cached = Counter(
            "flwr_vfl_cached_rows", "Rows scored without an exchange.", registry=registry
        )
        self._empty = Counter("flwr_vfl_empty_rows", "Rows with no prediction.", registry=registry)
        self._by_party = {
            kind: Counter(f"flwr_vfl_{kind}_rows", text, ["party"], registry=registry)
            for kind, text in _BY_PARTY.items()
        }
        self._up = Gauge(
            "flwr_vfl_party_up", "1 if it answered when last asked.", ["party"], registry=registry
        )
        self._model = Gauge(
            "flwr_vfl_model", "The model in use.", ["name", "id"], registry=registry
        )

    def observe(self, predictor: GridPredictor, scores: Scores) -> None:
        """Count one request's predictions."""
        frame, parties = scores.frame, predictor.parties
        self._rows.inc(len(frame))
        self._cached.inc(scores.cached)
        self._empty.inc(int(frame["prediction"].isna().sum()))
        if predictor is self._follower.current:
            self._drift.observe(predictor.drift, scores.tallies)
        named = {c: named_flags(parties, frame[c]) for c in ("missing", "failed", "suspects")}
        named["lacking"] = named["missing"] & ~named["failed"] & ~named["suspects"]
        for kind, flags in named.items():
            for party, count in zip(parties, flags.sum(0).tolist(), strict=True):
                self._by_party[kind].labels(party).inc(count)

    def observe_refusal(self, failed: Sequence[str], rows: int) -> None:
        """Count the rows of a request that was refused because these parties failed."""
        for party in failed:
            self._by_party["failed"].labels(party).inc(rows)

    def log_parties(self) -> None:
        """Log which parties have stopped or started answering since the last call."""
        predictor = self._follower.current
        failing = predictor.asker.failing()
        before, self._failing = self._failing, set(failing)
        for party in predictor.parties:
            if party in failing and party not in before:
                logger.warning("The party '%s' has failed: %s", party, failing[party])
            elif party in before and party not in failing:
                logger.info("The party '%s' answers again.", party)

    def text(self) -> bytes:
        """Return the metrics in Prometheus's text format."""
        predictor = self._follower.current
        failing = predictor.asker.failing()
        self._up.clear()
        for party in predictor.parties:
            self._up.labels(party).set(party not in failing)
        self._model.clear()
        self._model.labels(predictor.options.model, predictor.model.manifest.model).set(1)
        return generate_latest(self._registry)
