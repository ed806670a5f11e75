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
from flwr_vfl.prediction.drift import DriftMonitor
from flwr_vfl.prediction.endpoint.drift import DriftCollector
from flwr_vfl.prediction.predictor import Scores

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 4, 6, 8, 10, 15, 30, 60)


class Metrics:
    """Counts what one endpoint has answered, and logs when a party stops or starts answering."""

    def __init__(self, parties: Sequence[str], drift: DriftMonitor) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._drift = DriftCollector(drift)
        registry.register(self._drift)
        self._parties, self._failing = parties, set[str]()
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
        self._named = {
            column: Counter(
                f"flwr_vfl_{column}_rows",
                f"Rows that named the party under '{column}'.",
                ["party"],
                registry=registry,
            )
            for column in ("missing", "suspects")
        }
        self._up = Gauge(
            "flwr_vfl_party_up", "1 if it answered when last asked.", ["party"], registry=registry
        )

    def observe(self, scores: Scores) -> None:
        """Count one request's predictions."""
        self._rows.inc(len(scores.frame))
        self._cached.inc(scores.cached)
        self._drift.observe(scores.tallies)
        for column, counter in self._named.items():
            names = [name for cell in scores.frame[column] for name in cell.split("|")]
            for party in self._parties:
                counter.labels(party).inc(names.count(party))
        self.observe_parties(scores.answered, scores.failures)

    def observe_parties(self, answered: Sequence[str], failures: dict[str, str]) -> None:
        """Note which parties answered, and why the others did not."""
        for party in answered:
            self._up.labels(party).set(1)
            if party in self._failing:
                self._failing.discard(party)
                logger.info("The party '%s' answers again.", party)
        for party, why in failures.items():
            self._up.labels(party).set(0)
            if party not in self._failing:
                self._failing.add(party)
                logger.warning("Answering without the party '%s': %s", party, why)

    def text(self) -> bytes:
        """Return the metrics in Prometheus's text format."""
        return generate_latest(self._registry)
