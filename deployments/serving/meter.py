"""Records metrics through Serve, which labels them with their deployment and replica."""

from collections.abc import Callable
from typing import Any

from ray.serve import metrics as serve_metrics

from stopline.deployments.metrics import Metric


class ServeMeter:
    def __init__(self) -> None:
        self._recorders: dict[Metric, Callable[..., Any]] = {}
        self._gauges: dict[Metric, float] = {}

    def record(self, metric: Metric, value: float = 1, **labels: str) -> None:
        if value == 0 and metric.kind == "counter":  # Ray refuses it
            return
        if (recorder := self._recorders.get(metric)) is None:
            recorder = self._recorders[metric] = _make_recorder(metric)
        recorder(value, labels)
        if metric.kind == "gauge":
            self._gauges[metric] = value

    def repeat_gauges(self) -> None:
        """Call this every few seconds: Ray drops a gauge that has not been set lately."""
        for metric, value in list(self._gauges.items()):
            self.record(metric, value)


def _make_recorder(metric: Metric) -> Callable[..., Any]:
    labels: Any = metric.labels  # Serve annotates any number of them as one
    if metric.kind == "counter":
        return serve_metrics.Counter(metric.name, metric.description, labels).inc
    if metric.kind == "gauge":
        return serve_metrics.Gauge(metric.name, metric.description, labels).set
    return serve_metrics.Histogram(metric.name, metric.description, list(metric.buckets), labels).observe
