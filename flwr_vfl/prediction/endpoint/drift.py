"""Drift over the endpoint's latest rows, as Prometheus gauges and as warnings in its log."""

import threading
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from flwr_vfl.log import logger
from flwr_vfl.monitoring.window import Window
from flwr_vfl.prediction.drift import DriftMonitor, Tallies


class DriftCollector(Collector):
    """Keeps a window for each party and for the label holder's own columns."""

    def __init__(self, monitor: DriftMonitor) -> None:
        self._lock = threading.Lock()
        self._begin(monitor)

    def _begin(self, monitor: DriftMonitor) -> None:
        self._monitor, self._drifting = monitor, set[str]()
        self._windows = {source: Window() for source in monitor.sources}

    def observe(self, monitor: DriftMonitor, tallies: Tallies) -> None:
        """Add one request's rows, and log when a source begins to drift.

        Another model's `monitor` starts the windows anew.
        """
        with self._lock:
            if monitor is not self._monitor:
                self._begin(monitor)
            self._add(tallies)

    def _add(self, tallies: Tallies) -> None:
        for source, tally in tallies.items():
            if self._windows[source].add(tally):
                notes = self._monitor.warnings({source: self._windows[source].total()})
                for note in () if source in self._drifting else notes:
                    logger.warning("%s", note)
                (self._drifting.add if notes else self._drifting.discard)(source)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Give the gauges of the windows that have enough rows."""
        labels = ["party", "kind", "column"]
        indices = GaugeMetricFamily("flwr_vfl_psi", "Stability of the latest rows.", labels=labels)
        alarms = GaugeMetricFamily("flwr_vfl_drift", "1 if they have shifted.", labels=labels)
        with self._lock:
            monitor, windows = self._monitor, self._windows
        for source, window in windows.items():
            for shift in monitor.compare(source, window.total()):
                indices.add_metric([source, shift.kind, shift.column], shift.psi)
                alarms.add_metric([source, shift.kind, shift.column], shift.is_drift)
        yield from (family for family in (indices, alarms) if family.samples)
