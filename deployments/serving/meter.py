"""Records a replica's metrics, both for our own `/metrics` and through Serve, for Ray's agents."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from ray import serve
from ray.serve import metrics as serve_metrics

from stopline.deployments.fleet.tables.broker import REPORT_EVERY_S
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.observability.metrics import Metric
from stopline.deployments.observability.registry import Reading, Tally, Totals
from stopline.deployments.serving.coordinator import call_coordinator

logger = logging.getLogger("ray.serve")


class ServeMeter:
    def __init__(self, model_name: str = "") -> None:
        """Without a model, each record names its own."""
        self._model_name = model_name
        self._tally = _reporter().tally

    def record(self, metric: Metric, value: float = 1, **labels: str) -> None:
        labels.setdefault("model", self._model_name)
        self._tally.add(metric, value, labels)


async def read_metrics() -> Reading:
    """Of the whole application, with this replica's up to date. Raises `ServingError`."""
    await _reporter().post()
    return await call_coordinator("read_metrics")


async def replaces_a_failure() -> bool:
    """Whether this replica takes the place of one that failed or was killed."""
    try:
        return bool(await call_coordinator("take_failure", serve.get_replica_context().deployment))
    except ServingError as error:
        logger.warning("A restart may go uncounted: %s", error)
        return False


async def send_last_report() -> None:
    """Call it when a healthy replica shuts down."""
    if _reporter().posted_at or _reporter().gather():
        with contextlib.suppress(ServingError):
            await _reporter().post(is_last=True)


class _Reporter:
    """Has a thread of its own, so that a busy event loop does not make the reports late."""

    def __init__(self) -> None:
        context = serve.get_replica_context()
        self._deployment, self._replica = context.deployment, context.replica_id.unique_id
        self.tally = Tally()
        self._totals = Totals(self._replica)
        self._gauges: dict[tuple[Any, ...], float] = {}
        self._lock = threading.Lock()
        self.posted_at = 0.0
        threading.Thread(target=asyncio.run, args=[self._post_forever()], name="metrics", daemon=True).start()

    def gather(self) -> bool:
        """Passes on what has been recorded, and says whether there was anything."""
        with self._lock:
            records = list(self.tally.take())
            for metric, value, labels in records:
                self._totals.record(metric, value, labels)
                if metric.kind == "gauge":
                    self._gauges[(metric, *labels.items())] = value
                elif value or metric.kind != "counter":  # Ray refuses to add 0
                    _ray_recorder(metric)(value, labels)
            for (metric, *pairs), value in self._gauges.items():  # Ray drops one that is not set again
                _ray_recorder(metric)(value, dict(pairs))
            return bool(records)

    async def post(self, is_last: bool = False) -> None:
        self.posted_at = time.monotonic()
        await asyncio.to_thread(self.gather)
        report = await asyncio.to_thread(self._totals.report)
        await call_coordinator("post_metrics", self._deployment, self._replica, report, is_last)

    async def _post_forever(self) -> None:
        while True:
            if self.gather() or time.monotonic() - self.posted_at > 2 * REPORT_EVERY_S:
                with contextlib.suppress(ServingError):  # `/metrics` says so if it lasts
                    await self.post()
            await asyncio.sleep(REPORT_EVERY_S)


@cache
def _reporter() -> _Reporter:
    return _Reporter()


@cache
def _ray_recorder(metric: Metric) -> Callable[..., Any]:
    labels: Any = ("model", *metric.labels)  # Serve annotates any number of them as one
    if metric.kind == "counter":
        return serve_metrics.Counter(metric.name, metric.description, labels).inc
    if metric.kind == "gauge":
        return serve_metrics.Gauge(metric.name, metric.description, labels).set
    return serve_metrics.Histogram(metric.name, metric.description, list(metric.buckets), labels).observe
