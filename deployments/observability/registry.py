"""Metrics on their way to `/metrics`: each replica's running totals, and a registry that holds them all.

A report is always a replica's whole totals, so one that is late or lost leaves no gap.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import prometheus_client
from prometheus_client.samples import Sample

from stopline.deployments.observability.metrics import Metric

LATE_S = 10.0
KEPT_S = 300.0  # after a replica has gone, so that every scraper sees its last counts

_METHODS = {"counter": "inc", "gauge": "set", "histogram": "observe"}

Report = dict[str, list[Sample]]  # by metric


class Tally:
    """What has been recorded and not yet passed on. Any thread may `add`, cheaply; one may `take`."""

    def __init__(self) -> None:
        self._values: defaultdict[tuple[Any, ...], deque[float]] = defaultdict(deque)

    def add(self, metric: Metric, value: float, labels: dict[str, str]) -> None:
        self._values[(metric, *labels.items())].append(value)

    def take(self) -> Iterator[tuple[Metric, float, dict[str, str]]]:
        """Each counter's sum, each gauge's last value, and every observation of a histogram."""
        for (metric, *labels), pending in self._values.copy().items():
            values = [pending.popleft() for _ in range(len(pending))]
            if values and metric.kind != "histogram":
                values = [sum(values) if metric.kind == "counter" else values[-1]]
            yield from ((metric, value, dict(labels)) for value in values)


class Totals:
    """One replica's. Thread-safe."""

    def __init__(self, replica: str) -> None:
        self._replica = replica
        self._series: dict[Metric, Any] = {}

    def record(self, metric: Metric, value: float, labels: dict[str, str]) -> None:
        if (series := self._series.get(metric)) is None:
            series = self._series[metric] = _make_series(metric)
        one = series.labels(replica=self._replica, **labels)
        getattr(one, _METHODS[metric.kind])(value)

    def report(self) -> Report:
        return {
            metric.name: [each for each in family.samples if not each.name.endswith("_created")]
            for metric, series in list(self._series.items())
            for family in series.collect()
        }


def _make_series(metric: Metric) -> Any:
    described = metric.name, metric.description, ("replica", "model", *metric.labels)
    if metric.kind == "histogram":
        return prometheus_client.Histogram(*described, registry=None, buckets=metric.buckets)
    kind = prometheus_client.Counter if metric.kind == "counter" else prometheus_client.Gauge
    return kind(*described, registry=None)


@dataclass
class _Entry:
    deployment: str
    report: Report
    heard_at: float
    has_left: bool  # in good order, or its failure has been counted


@dataclass
class Reading:
    running: list[Report]
    gone: list[Report]
    late: list[str]  # running replicas whose report is old


class MetricsRegistry:
    def __init__(self, is_alive: Callable[[str], bool]) -> None:
        self._is_alive = is_alive
        self._entries: dict[str, _Entry] = {}

    def post(self, deployment: str, replica: str, report: Report, is_last: bool) -> None:
        has_left = is_last or (replica in self._entries and self._entries[replica].has_left)
        self._entries[replica] = _Entry(deployment, report, time.monotonic(), has_left)

    def read(self) -> Reading:
        reading = Reading([], [], [])
        for replica, entry in list(self._entries.items()):
            age_s = time.monotonic() - entry.heard_at
            if self._is_alive(replica) and not entry.has_left:
                reading.running.append(entry.report)
                if age_s > LATE_S:
                    reading.late.append(f"{entry.deployment} {replica}")
            elif age_s < KEPT_S:
                reading.gone.append(entry.report)
            elif entry.has_left or age_s > 12 * KEPT_S:  # a large model's replacement takes long to load
                del self._entries[replica]
        return reading

    def take_failure(self, deployment: str) -> bool:
        """Whether a replica of `deployment` has died without a last report. Each counts only once."""
        for replica, entry in self._entries.items():
            if entry.deployment == deployment and not entry.has_left and not self._is_alive(replica):
                entry.has_left = True
                return True
        return False
