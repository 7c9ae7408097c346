"""`/metrics`: what every replica has recorded, and whether that is up to date."""

import asyncio
from collections.abc import Iterable

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.deployments.messages.notices import warn
from stopline.deployments.observability import metrics
from stopline.deployments.observability.registry import LATE_S, Reading
from stopline.deployments.serving.meter import read_metrics

DECLARED = [value for value in vars(metrics).values() if isinstance(value, metrics.Metric)]


def routes() -> list[BaseRoute]:
    """For a Serve replica, whose application's metrics these are."""

    async def get_metrics(request: Request) -> Response:
        """The server's metrics, in Prometheus's text format."""
        reading = await read_metrics()
        if reading.late:
            warn(f"the metrics of {', '.join(reading.late)} are more than {LATE_S:g} s old")
        return Response(await asyncio.to_thread(render, reading), media_type="text/plain; version=0.0.4")

    return [Route("/metrics", get_metrics)]


def render(reading: Reading) -> bytes:
    return generate_latest(_Families(reading))


class _Families(Collector):
    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    def collect(self) -> Iterable[Metric]:
        running, gone = self._reading.running, self._reading.gone
        for metric in DECLARED:
            family = Metric(metric.name, metric.description, metric.kind)
            for report in running if metric.kind == "gauge" else running + gone:
                family.samples += report.get(metric.name, [])
            if metric.kind == "counter" and not (family.samples or metric.labels):
                family.add_sample(f"{metric.name}_total", {}, 0)
            yield family
        description = f"Running replicas whose metrics are more than {LATE_S:g} s old."
        yield GaugeMetricFamily("stopline_metrics_late_replicas", description, len(self._reading.late))
